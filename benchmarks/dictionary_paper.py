"""Reproduce the experiment of Shi, Fang et al. (2014) on scikit-image's sample images.

    python benchmarks/dictionary_paper.py docs/images

Prints the PSNR table as Markdown and writes two figures to the output directory.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import signal
from skimage import data, transform

import lowlight as ll
from lowlight.api.deconvolve import plan_deconvolve
from lowlight.core.progress import ExecutionContext
from lowlight.restoration import Tile

SHI_KERNEL_ROWS = "0111100 1100010 0000110 0011000 0110011 0100110 0111100"
KERNELS = {
    "Gaussian": ll.psf.gaussian(1.5),
    "uniform": ll.psf.box(5),
    "shi": np.array([[int(digit) for digit in row] for row in SHI_KERNEL_ROWS.split()]) / 22,
}
PEAKS = (30, 255, 1000)
METHODS = {
    "framelet": "framelet",
    "tv_dictionary": "tv_dictionary",
    "framelet_dictionary": "framelet_dictionary",
    "the same, start=False": {"name": "framelet_dictionary", "start": False},
    "auto": "auto",
}
PLOTTED_KERNEL, PLOTTED_PEAK, PLOTTED_ITERATION_COUNT = "shi", 255, 80
NOISE = ll.NoiseModel(gain=1)
# The experiment gives every method the exact kernel and the raw counts.
FIXED_INPUT = {"refine_psf": False, "correct_defects": False}


def load_scenes(size):
    """Return a crop of the photograph downscaled by 2, and the whole phantom, each `size` pixels square."""
    camera = transform.downscale_local_mean(data.camera(), 2)
    top, left = (min(start, max(len(camera) - size, 0)) for start in (24, 64))
    return {
        "camera": camera[top : top + size, left : left + size],
        "phantom": transform.resize(data.shepp_logan_phantom(), (size, size)),
    }


def simulate_observation(scene, psf, peak):
    """Return the ground truth in photons, and blurred counts that include signal from outside its borders."""
    photons, margin = scene * peak / scene.max(), len(psf) // 2
    blurred = np.maximum(signal.fftconvolve(photons, psf, "valid"), 0)
    return photons[margin:-margin, margin:-margin], np.random.default_rng(0).poisson(blurred)


def compute_psnr(image, ground_truth):
    return 10 * np.log10(ground_truth.max() ** 2 / np.mean((image - ground_truth) ** 2))


def plot_curves(figure, ground_truth, counts, methods):
    """Plot NSDE and PSNR per iteration, and PSNR against each parameter of `framelet_dictionary`."""
    nsde_axes, psnr_axes, parameter_axes = figure.subplots(1, 3)
    tile, context = Tile(counts[None].astype(np.float32)), ExecutionContext()
    iterations = range(1, PLOTTED_ITERATION_COUNT + 1)
    for name, method in methods.items():
        if name == "auto":
            continue
        problem = method.create_problem(method.prepare_tile(tile, context), context)
        solver = method.create_solver(problem, context)
        nsde_values, psnr_values = [], []
        for _ in iterations:
            nsde_values.append(solver.run_iteration())
            psnr_values.append(compute_psnr(problem.extract_result(solver.image)[0], ground_truth))
        nsde_axes.semilogy(iterations[1:], nsde_values[1:], label=name)
        psnr_axes.plot(iterations, psnr_values)
    method, factors = methods["framelet_dictionary"], 2.0 ** np.arange(-4, 5)
    for name in ("weight", "patch_weight", "threshold", "penalty"):
        variants = (replace(method, **{name: getattr(method, name) * factor}) for factor in factors)
        psnr_values = [
            compute_psnr(variant.restore_tile(tile, context)[0], ground_truth) for variant in variants
        ]
        parameter_axes.semilogx(factors, psnr_values, ".-", label=name)
    nsde_axes.set(xlabel="iteration", ylabel="NSDE")
    psnr_axes.set(xlabel="iteration", ylabel="PSNR, dB")
    parameter_axes.set(xlabel="multiple of the tuned value", ylabel="PSNR, dB")
    nsde_axes.legend(fontsize=8)
    parameter_axes.legend(fontsize=8)


def format_psnr_cells(psnr_values):
    return " | ".join(f"{psnr:.2f}" for psnr in psnr_values)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--side", type=int, default=144, help="side length of each image, in pixels")
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    image_figure, curve_figure = (Figure(size, layout="constrained") for size in ((12, 4.4), (11, 3.2)))
    axes_rows, psnr_rows = iter(image_figure.subplots(2, 6)), []

    print("| Image | Kernel | Peak | input |", " | ".join(METHODS), "|")
    print("|---" * (4 + len(METHODS)) + "|")
    for (scene_name, scene), (kernel_name, psf), peak in product(
        load_scenes(args.side).items(), KERNELS.items(), PEAKS
    ):
        ground_truth, counts = simulate_observation(scene, psf, peak)
        plans = {
            name: plan_deconvolve(counts, psf, NOISE, method=method, **FIXED_INPUT)
            for name, method in METHODS.items()
        }
        results = {"input": counts} | {name: plan.compute() for name, plan in plans.items()}
        psnr_rows.append([compute_psnr(result, ground_truth) for result in results.values()])
        print(f"| {scene_name} | {kernel_name} | {peak} | {format_psnr_cells(psnr_rows[-1])} |", flush=True)
        if (kernel_name, peak) != (PLOTTED_KERNEL, PLOTTED_PEAK):
            continue
        atoms = peak * plans["framelet_dictionary"].dictionaries[0].render_mosaic()
        panels = [("ground truth", ground_truth), *list(results.items())[:4], ("atoms", atoms)]
        for axes, (title, panel) in zip(next(axes_rows), panels, strict=True):
            axes.imshow(panel, cmap="gray", vmin=0, vmax=peak, interpolation="nearest")
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
        if scene_name == "camera":
            methods = {name: plan.methods[0] for name, plan in plans.items()}
            plot_curves(curve_figure, ground_truth, counts, methods)
    print(f"| mean | | | {format_psnr_cells(np.mean(psnr_rows, axis=0))} |")
    image_figure.savefig(args.output_directory / "dictionary-images.jpg", dpi=90, pil_kwargs={"quality": 90})
    curve_figure.savefig(args.output_directory / "dictionary-curves.png", dpi=80)


if __name__ == "__main__":
    main()
