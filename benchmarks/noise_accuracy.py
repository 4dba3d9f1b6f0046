"""Gain error and coverage of its 95 % interval, on scikit-image's images with simulated noise.

python benchmarks/noise_accuracy.py [SEED_COUNT]
"""

import argparse
from itertools import product

import numpy as np
from scipy import ndimage
from skimage import data

import lowlight as ll

CAMERA = ll.NoiseModel(gain=2.2, offset=100, read_noise=3)


def measure_accuracy(images, method, seed_count):
    """Return the median and the 90th percentile of the gain error, and the coverage, all in percent."""
    errors, is_covered = [], []
    for seed, (image, peak, _) in enumerate(product(images, (10, 50, 400), range(seed_count))):
        frames = np.stack([image] * (2 if method == "temporal" else 1))
        noisy = ll.simulate(frames, CAMERA, peak=peak, seed=seed, quantise=True)
        (fit,) = ll.estimate_noise(noisy, axes="TYX", method=method).channels
        lower, upper = fit.intervals.get("gain", (0, 0))
        errors.append(100 * abs(fit.model.gain / CAMERA.gain - 1))
        is_covered.append(lower <= CAMERA.gain <= upper)
    return *np.percentile(errors, (50, 90)), 100 * np.mean(is_covered)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seed_count", type=int, nargs="?", default=8)
    seed_count = parser.parse_args().seed_count
    photographs = [load_image()[:384, :384] / 255 for load_image in (data.camera, data.coins, data.moon)]
    scenes = {"blurred": [ndimage.gaussian_filter(image, 1.5) for image in photographs], "sharp": photographs}
    print("| Scenes | Method | Median error | 90th percentile | Interval coverage |\n|---|---|---|---|---|")
    for (name, images), method in product(scenes.items(), ("blind", "foi", "temporal")):
        median, percentile_90, coverage = measure_accuracy(images, method, seed_count)
        print(f"| {name} | `{method}` | {median:.1f} % | {percentile_90:.1f} % | {coverage:.0f} % |")


if __name__ == "__main__":
    main()
