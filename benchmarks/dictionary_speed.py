"""Time OMP against SPAMS, and framelet_dictionary on a 512 x 512 image, dictionary learning included.

    python benchmarks/dictionary_speed.py

SPAMS (``spams-bin``) is only a baseline: install it separately and add it to PYTHONPATH.
"""

import argparse
import time

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from skimage import data

import lowlight as ll
from lowlight.core.parallel import get_cpu_count
from lowlight.sparse.omp import SparseCoder


def measure_min_time(function, repeat_count=3):
    """Return the minimum run time of `function` in seconds, after one warm-up call, and its result."""
    result, durations = function(), []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations), result


def measure_omp(photons):
    import spams

    patches = sliding_window_view(np.random.default_rng(0).poisson(photons), (8, 8)).reshape(-1, 64)
    signals = (patches - patches.mean(axis=1, keepdims=True)).astype(np.float32)
    atoms, cpu_count = ll.Dictionary.dct().atoms, get_cpu_count()
    lowlight_seconds, code = measure_min_time(
        lambda: SparseCoder(atoms).encode_signals(signals, 5, worker_count=cpu_count)
    )
    spams_seconds, coefficients = measure_min_time(
        lambda: spams.omp(signals.T, atoms.T, L=5, eps=0.0, lambda1=0.0, numThreads=cpu_count)
    )
    print(f"OMP, 64 x {len(atoms)}, 5 atoms, {len(signals)} patches, {cpu_count} cores")
    for name, seconds, reconstruction, mean_atom_count in (
        ("Lowlight", lowlight_seconds, SparseCoder(atoms).decode_signals(code), code.counts.mean()),
        ("SPAMS", spams_seconds, coefficients.T @ atoms, coefficients.nnz / len(signals)),
    ):
        rmse = np.sqrt(np.mean(np.square(signals - reconstruction), dtype=float))
        throughput = len(signals) / seconds
        print(f"  {name:9}{throughput:12,.0f} patches/s, {mean_atom_count:.2f} atoms, RMSE {rmse:.4f}")
    print(f"  Lowlight is {spams_seconds / lowlight_seconds:.1f} times as fast")


def measure_deconvolution(photons):
    noise, psf = ll.NoiseModel(gain=1), ll.psf.gaussian(1.5)
    blurred = ll.simulate(photons, noise, psf=psf)
    seconds, _ = measure_min_time(lambda: ll.deconvolve(blurred, psf, noise, method="framelet_dictionary"), 1)
    row_count, column_count = photons.shape
    print(f"framelet_dictionary, {row_count} x {column_count}, learning included: {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=512, help="side length of the image, in pixels")
    size = parser.parse_args().side
    photons = data.camera()[:size, :size].astype(float)
    measure_omp(photons)
    measure_deconvolution(photons)


if __name__ == "__main__":
    main()
