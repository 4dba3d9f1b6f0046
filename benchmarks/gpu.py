"""Time Lowlight on a GPU, warm, from host array to host array, and compare its results with the CPU's.

    python benchmarks/gpu.py                                  # every section, on 128 x 1024 x 1024
    python benchmarks/gpu.py denoise --device mps --shape 32 512 512

The noise model and the PSF are given; every other argument has its default. `richardson_lucy` needs CuPy.
"""

import argparse
import math
import time
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft

import lowlight as ll
from lowlight.backends import get_backend
from lowlight.samples.scenes import generate_cell_volume

CAMERA = ll.NoiseModel(gain=2, offset=100, read_noise=2.6)
# In photoelectrons.
PEAK, BACKGROUND = 100, 2
# The scene is one cell of this shape, repeated, with independent noise.
CELL_SHAPE, PSF_SHAPE = (64, 256, 256), (31, 33, 33)
MOVIE_SHAPE = (1024, 512, 512)
MAX_PLAIN_ITERATIONS = 1000


class Scene(NamedTuple):
    """Arrays in the camera's units, but for the PSF."""

    truth: np.ndarray
    noisy: np.ndarray
    psf: np.ndarray | None = None

    def crop(self, shape):
        window = tuple(map(slice, shape))
        return Scene(self.truth[window], self.noisy[window], self.psf)

    def compute_psnr(self, result):
        """Return the PSNR in dB, on every third row."""
        error = np.mean(np.square(result[:, ::3] - self.truth[:, ::3]), dtype=float)
        return 10 * math.log10((PEAK * CAMERA.gain) ** 2 / error)


def repeat_cell(cell, shape):
    counts = [math.ceil(size / length) for size, length in zip(shape, cell.shape, strict=True)]
    return np.tile(cell.astype(np.float32), counts)[tuple(map(slice, shape))]


def expose_scene(photons, blurred, device, psf=None):
    torch.manual_seed(0)
    counts = torch.poisson(torch.as_tensor(blurred, device="cuda" if device.startswith("cuda") else "cpu"))
    pixels = counts * CAMERA.gain + CAMERA.offset + CAMERA.read_noise * torch.randn_like(counts)
    return Scene(photons * CAMERA.gain + CAMERA.offset, pixels.round().cpu().numpy().astype(np.uint16), psf)


def create_scenes(shape, device):
    """Return a noisy volume, and a blurred noisy volume."""
    cell = generate_cell_volume(np.random.default_rng(0), CELL_SHAPE, 2.0)
    psf = ll.psf.widefield(
        na=1.3, emission=0.52, pixel_size=0.08, z_step=0.16, immersion_index=1.515, shape=PSF_SHAPE
    )
    wrapped = np.zeros(CELL_SHAPE)
    wrapped[np.ix_(*(np.arange(size) - size // 2 for size in psf.shape))] = psf
    blurred = fft.irfftn(fft.rfftn(cell) * fft.rfftn(wrapped), CELL_SHAPE).clip(0)
    sharp, blurred = (repeat_cell(BACKGROUND + PEAK * x / blurred.max(), shape) for x in (cell, blurred))
    return expose_scene(blurred, blurred, device), expose_scene(sharp, blurred, device, psf)


def create_movie(shape, device):
    """Return a still scene in which two sets of structures brighten and fade independently."""
    cell = generate_cell_volume(np.random.default_rng(0), CELL_SHAPE, 2.0)
    first, second = (
        repeat_cell(part.max(0)[None] / cell.max(), (1, *shape[1:])) for part in np.split(cell, 2)
    )
    frames = np.arange(shape[0], dtype=np.float32)[:, None, None]
    photons = BACKGROUND + PEAK * (first * np.sin(frames / 9) ** 2 + second * np.cos(frames / 23) ** 2)
    return expose_scene(photons, photons, device)


def measure_seconds(function, repeat_count=3):
    """Return the shortest time of `function` after a first call, and its result."""
    function()
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def restore_scene(scene, device, axes="ZYX", **keywords):
    if scene.psf is None:
        return ll.denoise(scene.noisy, CAMERA, axes=axes, device=device, **keywords)
    return ll.deconvolve(scene.noisy, scene.psf, CAMERA, axes=axes, device=device, **keywords)


def report_agreement(noisy, blurred, device):
    """Print the RMS difference between the GPU and the CPU, over the CPU's error. The bar is 2 %."""
    cases = [(noisy, method) for method in ("auto", "bm3d")]
    cases += [
        (blurred, method) for method in ("auto", "richardson_lucy", "richardson_lucy_tv", "tv", "framelet")
    ]
    for scene, method in cases:
        volume, plane = (
            scene.crop((33, 128, 128)),
            Scene(scene.truth[32:33], scene.noisy[32:33]).crop((1, 512, 512)),
        )
        if scene.psf is not None:
            plane = plane._replace(psf=scene.psf.sum(0))
        for part, axes in ((volume, "ZYX"), (plane, "QYX")):
            expected, result = (restore_scene(part, name, axes, method=method) for name in ("cpu", device))
            ratio = np.linalg.norm(result - expected) / np.linalg.norm(expected - part.truth)
            operation = "denoise" if scene.psf is None else "deconvolve"
            print(f"{operation} {method}, {axes}: differs from the CPU by {ratio:.3%} of its error")


def report_default(name, scene, device, axes="ZYX"):
    seconds, result = measure_seconds(lambda: restore_scene(scene, device, axes), 2)
    rate = f", {len(result) / seconds:.0f} frames/s" if axes == "TYX" else ""
    print(f"{name} {result.shape}: {seconds:.2f} s{rate}, {scene.compute_psnr(result):.2f} dB")


def iterate_plain_richardson_lucy(scene):
    """Yield each estimate of the textbook iteration in CuPy, in photoelectrons, on a reflected image."""
    import cupy

    margins = [
        (size // 2, fft.next_fast_len(length + size - 1, real=True) - length - size // 2)
        for length, size in zip(scene.noisy.shape, scene.psf.shape, strict=True)
    ]
    window = tuple(
        slice(before, before + size) for (before, _), size in zip(margins, scene.noisy.shape, strict=True)
    )
    counts = ((cupy.asarray(scene.noisy).astype(cupy.float32) - CAMERA.offset) / CAMERA.gain).clip(0)
    counts = cupy.pad(counts, margins, "symmetric")
    kernel = cupy.zeros_like(counts)
    kernel[cupy.ix_(*(cupy.arange(size) - size // 2 for size in scene.psf.shape))] = cupy.asarray(scene.psf)
    transfer, estimate = cupy.fft.rfftn(kernel), counts + 1e-3
    adjoint_transfer = transfer.conj()
    while True:
        blurred = cupy.fft.irfftn(cupy.fft.rfftn(estimate) * transfer, counts.shape)
        ratio = counts / cupy.maximum(blurred, 1e-6)
        estimate *= cupy.fft.irfftn(cupy.fft.rfftn(ratio) * adjoint_transfer, counts.shape)
        yield estimate[window]


def report_richardson_lucy(scene, device):
    """Compare with plain Richardson-Lucy, stopped at its best by the truth. The bar is 4 times as fast."""
    import cupy

    truth, errors = (cupy.asarray(scene.truth) - CAMERA.offset) / CAMERA.gain, []
    for estimate in iterate_plain_richardson_lucy(scene):
        errors.append(float(cupy.square(estimate - truth).mean(dtype=float)))
        if errors[-1] > 1.01 * min(errors) or len(errors) == MAX_PLAIN_ITERATIONS:
            break
    plain_count = int(np.argmin(errors)) + 1

    def run_plain():
        for count, estimate in enumerate(iterate_plain_richardson_lucy(scene), 1):
            if count == plain_count:
                return (estimate * CAMERA.gain + CAMERA.offset).get()

    plain_seconds, result = measure_seconds(run_plain, 1)
    target = scene.compute_psnr(result)
    print(f"plain CuPy Richardson-Lucy: {plain_count} iterations, {plain_seconds:.2f} s, {target:.2f} dB")
    for count in np.unique(np.geomspace(max(plain_count**0.5, 2), 4 * plain_count, 24).astype(int)).tolist():
        keywords = {"method": "richardson_lucy", "iterations": count, "refine_psf": False}
        if (psnr := scene.compute_psnr(restore_scene(scene, device, **keywords))) >= target:
            break
    seconds, _ = measure_seconds(lambda: restore_scene(scene, device, **keywords), 2)
    ratio = plain_seconds / seconds
    print(f"richardson_lucy: {count} iterations, {seconds:.2f} s, {psnr:.2f} dB, {ratio:.1f} times as fast")


def report_iteration(scene, device):
    """Compare one Richardson-Lucy iteration on the whole volume with its four FFTs."""
    backend = get_backend(device)
    operator, counts = (
        backend.create_convolution(scene.psf, scene.noisy.shape),
        backend.from_numpy(scene.truth),
    )
    image = operator.apply_adjoint(counts) + 1
    workspace = backend.create_richardson_lucy_workspace(
        operator, image.clone(), excess=counts, pedestal=counts[:1], inverse_coverage=torch.ones_like(image)
    )

    def run_transforms():
        for _ in range(2):
            result = torch.fft.irfftn(torch.fft.rfftn(image), image.shape, norm="forward")
        return float(result[0, 0, 0])

    iteration, transforms = (
        measure_seconds(f, 5)[0] for f in (lambda: workspace.run_update(0.2, 0.2), run_transforms)
    )
    print(
        f"iteration on {operator.input_shape}: {1e3 * iteration:.1f} ms; its FFTs: {1e3 * transforms:.1f} ms"
    )


def main():
    sections = {
        "agreement": lambda: report_agreement(noisy, blurred, device),
        "denoise": lambda: report_default("denoise", noisy, device),
        "deconvolve": lambda: report_default("deconvolve", blurred, device),
        "iteration": lambda: report_iteration(blurred, device),
        "richardson_lucy": lambda: report_richardson_lucy(blurred, device),
        "movie": lambda: report_default("movie", create_movie(arguments.movie_shape, device), device, "TYX"),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=list(sections))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", type=int, nargs=3, default=(128, 1024, 1024))
    parser.add_argument("--movie-shape", type=int, nargs=3, default=MOVIE_SHAPE)
    arguments = parser.parse_args()
    device = arguments.device
    print(
        torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "PyTorch",
        torch.__version__,
    )
    noisy, blurred = create_scenes(arguments.shape, device)
    for name in arguments.sections or sections:
        sections[name]()


if __name__ == "__main__":
    main()
