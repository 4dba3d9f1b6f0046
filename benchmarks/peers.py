"""Third-party baselines. A peer is skipped unless it is installed; none is a dependency of Lowlight.

They are scikit-image, `bm3d` and `bm4d`, `vapoursynth<80` with `vapoursynth-bm3dcpu`, and deconwolf's `dw` on
PATH. Each ``create_*_peer`` returns a function for everything.py to time, or None. `get_denoisers` and
`get_deconvolvers` return the peers that pairs.py compares.
"""

import os
import shutil
import subprocess
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tifffile

import lowlight as ll

# Both Lowlight and deconwolf run this many iterations.
RICHARDSON_LUCY_ITERATION_COUNT = 20


def read_stabilised_image(inputs):
    return ll.anscombe(inputs.read_image("noisy.ome.tif"), inputs.noise)


def create_reference_bm3d_peer(inputs):
    """Use the authors' implementation of BM3D, or of BM4D for a volume."""
    if not (find_spec("bm3d") and find_spec("bm4d")):
        return None
    import bm3d
    import bm4d

    image = read_stabilised_image(inputs)
    if "Z" in inputs.axes:
        return partial(bm4d.bm4d, image, 1.0)
    return lambda: [bm3d.bm3d(plane, 1.0) for plane in image.reshape(-1, *image.shape[-2:])]


def create_bm3dcpu_peer(inputs):
    """Use VapourSynth's BM3D, configured to be within 0.25 dB of the reference, as method `bm3d` is."""
    if not find_spec("vapoursynth"):
        return None
    import vapoursynth as vs

    planes = read_stabilised_image(inputs).reshape(-1, *inputs.shape[-2:])

    def fill_frame(n, f):  # VapourSynth passes the frame index and the frame by these keywords
        frame = f.copy()
        np.asarray(frame[0])[:] = planes[n] / 255
        return frame

    def run_bm3dcpu():
        blank_clip = vs.core.std.BlankClip(
            length=len(planes), height=planes.shape[1], width=planes.shape[2], format=vs.GRAYS
        )
        clip = vs.core.std.ModifyFrame(blank_clip, blank_clip, fill_frame)
        run_stage = partial(vs.core.bm3dcpu.BM3D, clip, sigma=1.4, block_step=3, bm_range=19)
        return [np.array(frame[0]) for frame in run_stage(ref=run_stage()).frames()]

    return run_bm3dcpu


def create_deconwolf_peer(inputs):
    if not shutil.which("dw") or inputs.axes == "QYX":
        return None
    input_path = inputs.get_path("dw-input.tif")
    tifffile.imwrite(input_path, inputs.read_image("noisy.ome.tif"), photometric="minisblack")
    paths = input_path, inputs.get_path("psf.tif"), inputs.get_path("dw.tif")
    return partial(run_deconwolf, *paths, RICHARDSON_LUCY_ITERATION_COUNT)


def run_deconwolf(input_path, psf_path, output_path, iteration_count, *flags):
    command = ["dw", "--threads", os.cpu_count(), "--iter", iteration_count, "--noplan", *flags]
    command += ["--overwrite", "--out", output_path, input_path, psf_path]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def create_numpy_simulation_peer(inputs):
    photons, noise, rng = inputs.read_image("clean.ome.tif"), inputs.noise, np.random.default_rng(0)
    return lambda: (
        noise.gain * rng.poisson(photons) + rng.normal(noise.offset, noise.read_noise, photons.shape)
    )


def get_denoisers(noise):
    """Return ``{name: (function of the image and a parameter, its candidate values)}`` for a noise model."""
    from scipy import ndimage

    def stabilise(denoise):
        return lambda image, value: ll.inverse_anscombe(denoise(ll.anscombe(image, noise), value), noise)

    denoisers = {"Gaussian filter": (ndimage.gaussian_filter, (0.5, 0.7, 1, 1.4, 2, 2.8, 4))}
    if find_spec("skimage"):
        from skimage.restoration import denoise_nl_means, denoise_tv_chambolle

        def apply_nl_means(image, cutoff):
            return denoise_nl_means(image, 5, 6 if image.ndim == 2 else 3, cutoff, sigma=1)

        denoisers["scikit-image NL-means"] = stabilise(apply_nl_means), (0.4, 0.6, 0.8, 1.1)
        denoisers["scikit-image TV"] = stabilise(denoise_tv_chambolle), (0.25, 0.5, 1, 2, 4)
    if find_spec("bm3d") and find_spec("bm4d"):
        import bm3d
        import bm4d

        denoisers["BM3D, BM4D"] = (
            stabilise(lambda image, sigma: (bm3d.bm3d if image.ndim == 2 else bm4d.bm4d)(image, sigma)),
            (1, 1.2),
        )
    return denoisers


def get_deconvolvers(noise, psf):
    """Return the deconvolvers for a noise model and a PSF of unit sum, as `get_denoisers` does."""

    def pad_borders(deconvolve):
        """Remove the offset and reflect the borders, as an expert would for a method that does neither."""

        def deconvolve_padded(image, value):
            padded = np.pad(image - noise.offset, [(size, size) for size in psf.shape], "symmetric")
            return deconvolve(padded, value)[tuple(slice(size, -size) for size in psf.shape)] + noise.offset

        return deconvolve_padded

    def apply_deconwolf(image, iteration_count):
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, name) for name in ("input.tif", "psf.tif", "output.tif")]
            for path, array in zip(paths, (np.maximum(image - noise.offset, 0), psf), strict=False):
                tifffile.imwrite(path, array.astype(np.float32), photometric="minisblack")
            run_deconwolf(*paths, iteration_count, "--float")
            return tifffile.imread(paths[2]).reshape(image.shape) + noise.offset

    deconvolvers = {}
    if find_spec("skimage"):
        from skimage.restoration import richardson_lucy, wiener

        deconvolvers["scikit-image Richardson-Lucy"] = (
            pad_borders(lambda image, count: richardson_lucy(np.maximum(image, 0), psf, count, clip=False)),
            (2, 4, 8, 16, 32, 64, 128),
        )
        deconvolvers["scikit-image Wiener"] = (
            pad_borders(lambda image, balance: wiener(image, psf, balance, clip=False)),
            (1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10),
        )
    if shutil.which("dw"):
        deconvolvers["deconwolf"] = apply_deconwolf, (3, 6, 12, 25, 50)
    return deconvolvers
