"""Fit the constants of `lowlight.artifacts.stripes`, and print them.

python training/stripes.py --data DIRECTORY
"""

import argparse
from pathlib import Path

import numpy as np
import scenes
from scipy import ndimage

from lowlight.artifacts.stripes import StripeCriteria, StripeStatistics, measure_stripe_statistics

ROW_COUNT, SCENE_COUNT = 144, 240
# The fraction of clean samples above the limit on the sign correlation, before its 5 standard errors.
CLEAN_RATE = 0.01
# The fraction of striped samples that each other limit rejects, and the number of such samples per scene.
MISS_RATE, STRIPE_DRAW_COUNT = 0.002, 6


def generate_photons(rng, recorded_planes):
    """Return the expected photons of a recorded or generated scene, and the variance of the read noise."""
    choice = rng.random()
    if choice < 0.5:
        plane = recorded_planes[rng.integers(len(recorded_planes))]
        plane = plane.T if rng.random() < 0.5 else plane
        row = rng.integers(len(plane) - ROW_COUNT + 1)
        scene = (plane[row : row + ROW_COUNT] / 255) ** 2
    elif choice < 0.7:
        scene = scenes.generate_specimen(rng, (1, ROW_COUNT, 2 * ROW_COUNT))[0]
    else:
        scene = scenes.generate_plane(rng, (1, ROW_COUNT, ROW_COUNT))[0]
    peak = scenes.draw_log_uniform(rng, 3, 300)
    return np.maximum(scene, 0) * peak / scene.max(), scenes.draw_log_uniform(rng, 0.7, 4) ** 2


def simulate_planes(rng, photons, read_variance, plane_count):
    """Return exposures without stripes, and the noise's sigma in the darkest quarter of the scene."""
    shape = (plane_count, *photons.shape)
    planes = rng.poisson(photons, shape) + rng.normal(0, read_variance**0.5, shape)
    return planes.astype(np.float32), float(np.sqrt(read_variance + np.quantile(photons, 0.125)))


def fit_criteria(rng, exposures):
    """Return the criteria that accept stripes, with the order that rejects the most blurred lines."""
    clean, striped, blurred = [], [], []
    for photons, read_variance in exposures:
        planes, noise_sigma = simulate_planes(rng, photons, read_variance, 4)
        clean.append(planes)
        for _ in range(STRIPE_DRAW_COUNT):
            sample = planes[: rng.choice([1, 4]), : rng.choice([64, ROW_COUNT])]
            sigma = noise_sigma * scenes.draw_log_uniform(rng, 0.2, 3)
            offsets = rng.normal(0, sigma, (*sample.shape[:2], 1)).astype(np.float32)
            striped.append(sample + offsets)
        blurred.append(sample + 3 * ndimage.gaussian_filter1d(offsets, rng.uniform(0.5, 1), 1))

    def measure_samples(samples, order, min_correlation):
        measurements = [measure_stripe_statistics(planes, order, min_correlation) for planes in samples]
        return np.array([measurement[0] for measurement in measurements if measurement])

    candidates = []
    for order in (4, 6, 8, 10):
        correlations = np.sort(measure_samples(clean, order, -1)[:, 0])
        correlation = correlations[-1 - int(CLEAN_RATE * len(clean))]
        statistics = measure_samples(striped, order, correlation)
        uniformity = np.quantile(statistics[:, 1], MISS_RATE)
        limits = [correlation, uniformity, *np.quantile(statistics[:, 2:], 1 - MISS_RATE, axis=0)]
        false_count = np.count_nonzero(measure_samples(blurred, order, correlation)[:, 3] <= limits[3])
        criteria = StripeCriteria(order, StripeStatistics(*(float(f"{limit:.2g}") for limit in limits)))
        print(f"{criteria}: {len(statistics)} striped samples correlate, {false_count} blurred ones pass")
        candidates.append((false_count, criteria))
    return min(candidates)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory of train2d.npz")
    with np.load(parser.parse_args().data / "train2d.npz") as archive:
        recorded_planes = list(archive.values())
    rng = np.random.default_rng(0)
    exposures = [generate_photons(rng, recorded_planes) for _ in range(SCENE_COUNT)]
    print("STRIPE_CRITERIA =", fit_criteria(rng, exposures), flush=True)


if __name__ == "__main__":
    main()
