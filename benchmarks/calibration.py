"""Confidence interval coverage, clipping bias, per-pixel maps and `ml` run time, on simulated detectors.

python benchmarks/calibration.py coverage clipping maps time
"""

import argparse
import time
from functools import partial

import numpy as np
from skimage import data, metrics

import lowlight as ll
from lowlight.api.calibrate import fit_calibration
from lowlight.noise.model import PixelMaps

CAMERA = ll.NoiseModel(gain=2.2, offset=100, read_noise=3)
SCENE = data.camera() / 255


def simulate_frames(photons, seed, model=CAMERA, frame_count=None):
    shape = (frame_count, *photons.shape) if frame_count else photons.shape
    return ll.simulate(np.broadcast_to(photons, shape), model, seed=seed)


def compute_reference(photons):
    return CAMERA.gain * photons + CAMERA.offset


def measure_coverage(run_count=300):
    photons = 30 * SCENE[::4, ::4]

    def fit_pair(method, offset, seed):
        noisy = simulate_frames(photons, seed)
        return ll.estimate_noise(noisy, compute_reference(photons), method=method, offset=offset)

    def fit_frames(seed):
        darks = simulate_frames(0 * photons, seed, frame_count=4)
        return fit_calibration(darks, simulate_frames(30 * photons, run_count + seed, frame_count=4))

    estimators = {
        f"{method}, offset {offset}": partial(fit_pair, method, offset)
        for method in ("variance", "cumulant", "ml")
        for offset in (100, None)
    }
    estimators["calibrate"] = fit_frames
    for name, run_estimator in estimators.items():
        fits = [run_estimator(seed).channels[0] for seed in range(run_count)]
        for parameter in ("gain", "offset", "read_noise"):
            if intervals := [fit.intervals[parameter] for fit in fits if parameter in fit.intervals]:
                coverage = np.mean(
                    [lower <= getattr(CAMERA, parameter) <= upper for lower, upper in intervals]
                )
                print(f"{name}: {parameter} covered in {coverage:.1%} of {len(intervals)} runs")


def measure_clipping_bias(run_count=20):
    for peak in (20, 200):
        photons, errors = peak * SCENE, []
        for seed in range(run_count):
            noisy = simulate_frames(photons, seed)
            clipped = noisy.clip(max=np.percentile(noisy, 90))
            model = ll.estimate_noise(clipped, compute_reference(photons), method="ml").model
            errors.append(100 * (model.gain / CAMERA.gain - 1))
        print(f"peak {peak}: gain error {np.mean(errors):+.2f} % mean, {np.abs(errors).max():.2f} % maximum")


def measure_pixel_map_psnr():
    """The sensor has 5 % gain variation, 1 e⁻ offset variation, and 5× read noise in 2 % of pixels."""
    rng, scene = np.random.default_rng(0), SCENE[::2, ::2]
    read_noise = 3 * rng.lognormal(0, 0.25, scene.shape) * np.where(rng.random(scene.shape) < 0.02, 5, 1)
    gain, offset = rng.normal(2.2, 0.11, scene.shape), rng.normal(100, 2.2, scene.shape)
    sensor = ll.NoiseModel(2.2, 100, 3, maps=PixelMaps(gain, offset, read_noise, np.zeros(scene.shape, bool)))
    flats = [simulate_frames(np.full(scene.shape, level), level, sensor, 50) for level in (100, 1000)]
    map_model = ll.calibrate(simulate_frames(0 * scene, 0, sensor, 200), flats)
    scalar_model = ll.NoiseModel(map_model.gain, map_model.offset, map_model.read_noise)
    for peak in (5, 20, 100):
        noisy, clean = simulate_frames(peak * scene, 1, sensor), compute_reference(peak * scene)
        scalar_psnr, map_psnr = (
            metrics.peak_signal_noise_ratio(
                clean, ll.denoise(noisy, model).astype(float), data_range=np.ptp(clean)
            )
            for model in (scalar_model, map_model)
        )
        print(f"peak {peak}: {scalar_psnr:.2f} dB without maps, {map_psnr - scalar_psnr:+.2f} dB with maps")


def measure_ml_time():
    for peak in (2, 20, 200, 1e4, 1e6):
        photons = peak * np.tile(SCENE, (2, 2))
        noisy, clean = simulate_frames(photons, 0), compute_reference(photons)
        ll.estimate_noise(noisy[::4], clean[::4], method="ml")  # loads the compiled kernel
        start_time = time.perf_counter()
        ll.estimate_noise(noisy, clean, method="ml")
        print(f"ml on one megapixel, peak {peak:g}: {time.perf_counter() - start_time:.2f} s")


def main():
    benchmarks = {
        "coverage": measure_coverage,
        "clipping": measure_clipping_bias,
        "maps": measure_pixel_map_psnr,
        "time": measure_ml_time,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    for name in parser.parse_args().benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
