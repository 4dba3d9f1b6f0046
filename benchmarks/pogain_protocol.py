"""PoGaIN's protocol for every estimator: y = Poisson(a x) / a + N(0, b²) on greyscale images in 0..1.

    python benchmarks/pogain_protocol.py --images DIRECTORY --grid 25 --seeds 10     # the paper's size

Prints the table of squared errors and saves the plots. Without --images it uses scikit-image's
photographs, most of which are in the CNN's training set.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from skimage import color, data, io, util

import lowlight as ll

PAIRED_METHODS, BLIND_METHODS = ("variance", "cumulant", "ml"), ("blind", "foi", "cnn")
SAMPLE_NAMES = ("astronaut", "brick", "camera", "cat", "clock", "coffee", "coins", "moon", "rocket", "text")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
PARAMETER_NAMES = ("1/a", "b²")


def load_scenes(directory):
    if directory is None:
        images = [getattr(data, name)() for name in SAMPLE_NAMES]
    else:
        paths = [path for path in sorted(directory.iterdir()) if path.suffix.lower() in IMAGE_SUFFIXES]
        images = [io.imread(path) for path in paths]
    return [
        color.rgb2gray(image[..., :3]) if image.ndim == 3 else util.img_as_float(image) for image in images
    ]


def estimate_parameters(method, noisy, clean):
    """Return 1/a, b² (the variance at intensity 0) and the log-likelihood; NaN if the input is rejected."""
    try:
        model = ll.estimate_noise(noisy, clean if method in PAIRED_METHODS else None, method=method).model
    except ValueError:
        return np.nan, np.nan, np.nan
    intercept = model.variance(0)
    zero_offset_model = ll.NoiseModel(model.gain, 0, np.sqrt(max(intercept, 0)))
    return model.gain, intercept, ll.log_likelihood(noisy[::3, ::3], clean[::3, ::3], zero_offset_model)


def run_protocol(images, grid_size, seed_count, methods):
    """Return rows of (image index, a, b), and each method's rows of errors in 1/a, b² and log-likelihood."""
    a_values, b_values = np.linspace(1, 100, grid_size), np.linspace(0.01, 0.15, grid_size)
    cases = list(product(range(len(images)), a_values, b_values, range(seed_count)))
    errors = {method: [] for method in methods}
    for case_index, (image_index, a, b, _) in enumerate(cases):
        rng, clean = np.random.default_rng(case_index), images[image_index]
        noisy = rng.poisson(a * clean) / a + b * rng.standard_normal(clean.shape)
        true_model = ll.NoiseModel.from_pogain(a, b)
        expected = 1 / a, b * b, ll.log_likelihood(noisy[::3, ::3], clean[::3, ::3], true_model)
        for method in methods:
            errors[method].append(np.subtract(estimate_parameters(method, noisy, clean), expected))
    return np.array(cases).T[:3], {method: np.array(rows).T for method, rows in errors.items()}


def print_table(errors):
    print("| Squared error | Method | Mean | Deviation | Upper quartile | Maximum | Rejected |")
    print("|---" * 7 + "|")
    for (row_index, name), method in product(enumerate(PARAMETER_NAMES), errors):
        squared = errors[method][row_index] ** 2
        statistics = (
            np.nanmean(squared),
            np.nanstd(squared),
            np.nanpercentile(squared, 75),
            np.nanmax(squared),
        )
        cells = " | ".join(f"{value:.1e}" for value in statistics)
        print(f"| {name} | `{method}` | {cells} | {np.isnan(squared).sum()} |")


def plot_errors(cases, errors, path):
    image_indices, a, b = cases
    figure = Figure((13, 9), layout="constrained")
    remaining_axes = iter(figure.subplots(3, 4).ravel())

    def plot_group_means(groups, label, title, values_by_method):
        axes, levels = next(remaining_axes), np.unique(groups)
        for method, values in values_by_method.items():
            axes.plot(levels, [np.nanmean(values[groups == level]) for level in levels], ".-", label=method)
        axes.set(xlabel=label, title=title)
        return axes

    def plot_mean_squared_error(groups, label, row_index):
        squared_errors = {method: rows[row_index] ** 2 for method, rows in errors.items()}
        title = f"Mean squared error of {PARAMETER_NAMES[row_index]}"
        plot_group_means(groups, label, title, squared_errors).set_yscale("log")

    for row_index, name in enumerate(PARAMETER_NAMES):
        signed_errors = {method: rows[row_index] for method, rows in errors.items()}
        for groups, label in ((a, "a"), (b, "b")):
            bias_axes = plot_group_means(groups, label, f"Bias of {name}", signed_errors)
            bias_axes.set_yscale("symlog", linthresh=1e-4)
            plot_mean_squared_error(groups, label, row_index)
    for row_index in range(len(PARAMETER_NAMES)):
        plot_mean_squared_error(image_indices, "image", row_index)
    is_non_positive = {method: rows[1] + b * b <= 1e-15 for method, rows in errors.items()}
    plot_group_means(b, "b", "Fraction of fits with b² ≤ 0", is_non_positive).legend()
    axes = next(remaining_axes)
    for rows in errors.values():
        axes.plot(np.linspace(0, 100, rows.shape[1]), np.sort(rows[2]))
    axes.set(xlabel="% of fits", title="Log-likelihood relative to true model")
    axes.set_yscale("symlog", linthresh=1e-4)
    axes.locator_params("y", numticks=8)
    figure.savefig(path, dpi=70)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=Path, help="directory of input images")
    parser.add_argument("--grid", type=int, default=4, help="number of values of a, and of b")
    parser.add_argument("--seeds", type=int, default=1, help="number of noise realisations per case")
    parser.add_argument("--methods", nargs="+", default=PAIRED_METHODS + BLIND_METHODS)
    parser.add_argument("--plot", type=Path, default=Path("pogain.png"), help="output path of the figure")
    args = parser.parse_args()
    cases, errors = run_protocol(load_scenes(args.images), args.grid, args.seeds, args.methods)
    print_table(errors)
    plot_errors(cases, errors, args.plot)


if __name__ == "__main__":
    main()
