"""Time each deconvolution method, and measure the fraction of a star's flux that it preserves.

python benchmarks/deconvolution.py speed [--shape 40 384 384] [--methods auto richardson_lucy]
python benchmarks/deconvolution.py photometry
"""

import argparse
import time

import numpy as np
from scipy import ndimage, signal

import lowlight as ll
from lowlight.api.deconvolve import plan_deconvolve

CAMERA = ll.NoiseModel(gain=1, read_noise=2)


def measure_speed(shape, methods):
    """Print the planning and run times on puncta and blobs, for the faster of two calls."""
    is_volume = len(shape) == 3
    psf = ll.psf.widefield(1.2, 520, 0.1, 0.25, 1.33, shape=(25, 41, 41)) if is_volume else ll.psf.moffat(4)
    rng = np.random.default_rng(0)
    scene = ndimage.gaussian_filter(rng.pareto(3, shape) * (rng.random(shape) < 0.003), 1)
    scene += 0.02 * (ndimage.gaussian_filter(rng.standard_normal(shape), 6) > 0.01) + 0.002
    image = ll.simulate(scene, CAMERA, psf=psf, peak=300)
    print(f"{'method':20} {'iterations':>10} {'plan, s':>10} {'run, s':>10}")
    for method in methods:
        timings = []
        for _ in range(2):
            start_time = time.perf_counter()
            plan = plan_deconvolve(image, psf, CAMERA, method=method, refine_psf=False)
            planning_end_time = time.perf_counter()
            plan.compute()
            timings.append((planning_end_time - start_time, time.perf_counter() - planning_end_time))
        planning_seconds, run_seconds = min(timings, key=sum)
        iteration_count = plan.get_method_settings()[0]["iterations"]
        print(f"{method:20} {iteration_count:10} {planning_seconds:10.2f} {run_seconds:10.2f}")


def measure_photometry(methods):
    """Print the percentage of the true flux within 1.5 FWHM of isolated stars on a sky of 100 photons."""
    snr_values, sky, psf = np.array([5, 10, 20, 50, 1000]), 100, ll.psf.moffat(4)
    rng = np.random.default_rng(0)
    positions = tuple(np.mgrid[16:640:32, 16:640:32] + rng.integers(-3, 4, (2, 20, 20)))
    snr_image = np.zeros((640, 640))
    snr_image[positions] = rng.permutation(np.resize(snr_values, 400)).reshape(20, 20)
    distance, nearest_index = ndimage.distance_transform_edt(snr_image == 0, return_indices=True)
    nearest_snr = snr_image[tuple(nearest_index)]
    unit_snr_flux = np.sqrt(CAMERA.variance(sky) / np.square(psf).sum())
    expected_fluxes = 80 * snr_values * unit_snr_flux  # 80 stars per SNR value
    image = ll.simulate(sky + signal.fftconvolve(snr_image * unit_snr_flux, psf, "same"), CAMERA)
    print(f"{'signal-to-noise':20}", *(f"{snr:6}" for snr in snr_values))
    for method in methods:
        result = ll.deconvolve(image, psf, CAMERA, method=method)
        result -= result[distance > 12].mean()
        fluxes = np.array([result[(distance <= 6) & (nearest_snr == snr)].sum() for snr in snr_values])
        print(f"{method:20}", *(f"{percentage:6.1f}" for percentage in 100 * fluxes / expected_fluxes))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["speed", "photometry"])
    parser.add_argument("--shape", type=int, nargs="+", default=[512, 512])
    parser.add_argument(
        "--methods", nargs="+", default=["auto", "richardson_lucy", "richardson_lucy_tv", "tv", "framelet"]
    )
    args = parser.parse_args()
    if args.benchmark == "speed":
        measure_speed(tuple(args.shape), args.methods)
    else:
        measure_photometry(args.methods)


if __name__ == "__main__":
    main()
