"""Compare Lowlight's defaults with the installed peers on your own pairs of images, in a Markdown table.

    python benchmarks/pairs.py DIRECTORY

    DIRECTORY/noisy/NAME.tif        any format that `lowlight.read` opens
    DIRECTORY/reference/NAME.tif    the same field with little noise, registered, in any linear units
    DIRECTORY/psf/NAME.tif          optional; or DIRECTORY/psf.tif for every pair

A pair with a PSF is deconvolved, and its reference must be the sharp scene. The others are denoised. Each
channel is a row. The reference is scaled once, by a linear fit to the noisy image, so a method that loses
flux is penalised. Lowlight gets no parameter. Each peer gets Lowlight's noise model, and the value of its
main parameter that scores best against the reference. Peers restore planes and volumes; see peers.py.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import peers

import lowlight as ll
from lowlight.operators.convolution import convolve_symmetric


def index_files(directory):
    """Return the files in `directory` by their name without the format's suffix."""
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    stems = (Path(path.name.removesuffix(".gz")).stem.removesuffix(".ome") for path in paths)
    return {stem: path for stem, path in zip(stems, paths, strict=True) if not stem.startswith(".")}


def find_pairs(directory):
    """Return the name, and the paths of the noisy image, the reference and the PSF or None, of each pair."""
    noisy_paths, references, psfs = (index_files(directory / name) for name in ("noisy", "reference", "psf"))
    if not noisy_paths:
        raise ValueError(f"{directory / 'noisy'} holds no file")
    if missing_names := sorted(noisy_paths.keys() - references.keys()):
        raise ValueError(f"{directory / 'reference'} has no file for {', '.join(missing_names)}")
    shared_psf = index_files(directory).get("psf")
    shared_psf = None if shared_psf == directory / "psf" else shared_psf
    return [(name, path, references[name], psfs.get(name, shared_psf)) for name, path in noisy_paths.items()]


def read_channels(path):
    """Return each channel of a file as a Stack in memory, without its axes of length 1."""
    stack = ll.read(path)
    dims = sorted(range(len(stack.axes)), key=lambda dim: stack.axes[dim] not in "CS")
    data = np.asarray(stack.data).transpose(dims)
    sizes = {stack.axes[dim]: size for dim, size in zip(dims, data.shape, strict=True)}
    axes = "".join(axis for axis, size in sizes.items() if axis not in "CS" and size > 1)
    return [ll.Stack(channel, axes) for channel in data.reshape(-1, *map(sizes.get, axes))]


def scale_reference(reference, noisy, psf):
    """Return `reference` in the units of `noisy`, by least squares on its blur by `psf` if there is one."""
    blurred = reference
    if psf is not None:
        blocks = reference.astype(np.float32).reshape(-1, *(1, *reference.shape[-psf.ndim :])[-3:])
        blurred = np.array([convolve_symmetric(block, psf.reshape(-1, *psf.shape[-2:])) for block in blocks])
    valid_mask = np.isfinite(blurred.ravel()) & np.isfinite(noisy.ravel())
    return np.polyval(np.polyfit(blurred.ravel()[valid_mask], noisy.ravel()[valid_mask], 1), reference)


def compute_psnr(image, reference):
    peak = np.nanmax(reference) - np.nanmin(reference)
    return 10 * np.log10(peak**2 / np.nanmean((image - reference) ** 2))


def measure_call(function, reference, *arguments):
    """Return the PSNR of ``function(*arguments)``, and its seconds."""
    start_time = time.perf_counter()
    result = function(*arguments)
    seconds = time.perf_counter() - start_time
    return compute_psnr(np.asarray(result, float), reference), seconds


def measure_channel(noisy, reference, psf, with_peers):
    """Return the PSNR and seconds of the input and of each method, by name."""
    image = noisy.data.astype(float)
    reference = scale_reference(reference.data.astype(float), image, psf)
    axes = noisy.axes[:-3] + "ZYX" if psf is not None and psf.ndim == 3 else noisy.axes

    def restore_image(pixels):
        return ll.denoise(pixels, axes=axes) if psf is None else ll.deconvolve(pixels, psf, axes=axes)

    scores = {
        "input": (compute_psnr(image, reference), 0),
        "Lowlight": measure_call(restore_image, reference, noisy.data),
    }
    noise = ll.estimate_noise(noisy).model if with_peers and np.isfinite(image).all() else None
    if noise and image.ndim <= 3 and (psf is None or psf.ndim == image.ndim):
        methods = peers.get_denoisers(noise) if psf is None else peers.get_deconvolvers(noise, psf)
        for name, (function, values) in methods.items():
            scores[name] = max(measure_call(function, reference, image, value) for value in values)
    return scores


def measure_pairs(pairs, with_peers):
    """Yield the operation, label and scores of each channel of each pair."""
    for name, noisy_path, reference_path, psf_path in pairs:
        channels, references = read_channels(noisy_path), read_channels(reference_path)
        shapes = [(len(stacks), *stacks[0].data.shape) for stacks in (channels, references)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{noisy_path} has channels and shape {shapes[0]}, but {reference_path} has {shapes[1]}"
            )
        psfs = (
            [(psf.data / psf.data.sum()).astype(np.float32) for psf in read_channels(psf_path)]
            if psf_path
            else [None]
        )
        if len(psfs) not in (1, len(channels)) or (psf_path and psfs[0].ndim > channels[0].data.ndim):
            raise ValueError(f"{psf_path} has more channels or dimensions than {noisy_path} can use")
        for index, (noisy, reference) in enumerate(zip(channels, references, strict=True)):
            label = f"{name}, channel {index}" if len(channels) > 1 else name
            scores = measure_channel(noisy, reference, psfs[index % len(psfs)], with_peers)
            yield "Deconvolution" if psf_path else "Denoising", label, scores


def print_table(title, rows):
    """Print the scores of `rows`, by label. A method has a mean only if it restored every row."""
    names = list(dict.fromkeys(name for scores in rows.values() for name in scores))
    means = {
        name: np.mean([scores[name] for scores in rows.values()], axis=0)
        for name in names
        if all(name in scores for scores in rows.values())
    }
    print(f"\n| {title}: PSNR, dB (seconds) |", " | ".join(names), "|\n|---|" + "---|" * len(names))
    for label, scores in [*rows.items(), ("mean", means)]:
        cells = (f"{scores[name][0]:.2f} ({scores[name][1]:.2g})" if name in scores else "" for name in names)
        print(f"| {label} |", " | ".join(cells).replace(" (0)", ""), "|")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--no-peers", action="store_true", help="measure only Lowlight")
    args, tables = parser.parse_args(), {}
    try:
        pairs = find_pairs(args.directory)
        # The first calls load the compiled kernels, which is not part of a pair's time.
        frame = np.random.default_rng(0).poisson(20, (64, 64))
        ll.denoise(frame)
        if any(psf_path for *_, psf_path in pairs):
            ll.deconvolve(frame, ll.psf.gaussian(1.5))
        for operation, label, scores in measure_pairs(pairs, not args.no_peers):
            tables.setdefault(operation, {})[label] = scores
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for operation, rows in tables.items():
        print_table(operation, rows)


if __name__ == "__main__":
    main()
