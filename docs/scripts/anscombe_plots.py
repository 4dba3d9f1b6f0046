"""Draw docs/images/anscombe.png: the variance after the transform, and the bias of each inverse."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import lowlight as ll
from lowlight.core.registry import INVERSES
from lowlight.noise.anscombe import apply_inverse_anscombe, compute_expected_anscombe

photons = np.geomspace(0.05, 50, 40)
figure = Figure(figsize=(10, 3.1), layout="constrained")
variance_axes, *bias_axes = figure.subplots(1, 3)
for sigma in range(4):
    camera = ll.NoiseModel(gain=1, read_noise=sigma)
    values = ll.anscombe(ll.simulate(np.tile(photons, (100_000, 1)), camera), camera)
    variance_axes.semilogx(photons, values.var(0, dtype=float), label=f"σ = {sigma} e⁻")
variance_axes.set(xlabel="photoelectrons", ylabel="variance after the transform")
variance_axes.legend()
for axes, sigma in zip(bias_axes, (0, 1), strict=True):
    expected_values = compute_expected_anscombe(photons, sigma**2)
    for method in INVERSES:
        axes.semilogx(
            photons, apply_inverse_anscombe(expected_values, sigma**2, method) - photons, label=method
        )
    axes.set(xlabel="photoelectrons", ylabel=f"bias of the inverse (e⁻), σ = {sigma} e⁻", ylim=(-0.35, 0.28))
bias_axes[1].legend(ncols=2, loc="upper center", fontsize="small")
figure.savefig(Path(__file__).parents[1] / "images" / "anscombe.png", dpi=90)
