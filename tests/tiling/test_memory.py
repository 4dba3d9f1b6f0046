"""A small tile's declared memory covers what it allocates."""

import tracemalloc

import numpy as np
import pytest
from helpers import make_blobs

import lowlight as ll
from lowlight.api.deconvolve import plan_deconvolve


@pytest.mark.parametrize("name", ["tv", "framelet"])
def test_declared_memory_includes_the_margin_of_the_solver_grid(name):
    image = np.random.default_rng(0).poisson(make_blobs((12, 36, 36)))
    method = {"name": name, "iterations": 2, "floor": 0, "weight": 0.1, "penalty": 0.1}
    options = {"method": method, "refine_psf": False, "correct_defects": False}
    plan = plan_deconvolve(image, ll.psf.gaussian((1.2, 1.5, 1.5)), ll.NoiseModel(1), **options)
    plan.compute()  # loads the kernels
    tracemalloc.start()
    try:
        plan.compute()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.25 * plan.methods[0].get_requirements(True).estimate_bytes(image.shape)
