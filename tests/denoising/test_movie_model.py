"""The parts of the long-range model of a movie."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

from lowlight.backends import get_backend
from lowlight.denoising.movie import blocks
from lowlight.denoising.movie.traces import denoise_traces
from lowlight.denoising.movie.transients import refine_transients

BACKEND = get_backend()


@pytest.mark.parametrize("plane_shape", [(3, 5), (16, 16), (21, 40)])
def test_blend_windows_sum_to_one_at_every_pixel(plane_shape):
    frames = np.random.default_rng(0).random((2, *plane_shape), np.float32)
    cells = blocks.split_into_cells(frames, BACKEND)
    footprints = blocks.apply_blend_window(
        blocks.join_quadrants(blocks.get_quadrant_cells(cells), BACKEND), BACKEND
    )
    traces = np.broadcast_to(np.eye(2, dtype=np.float32), (*footprints.shape[:2], 2, 2))
    restored = blocks.merge_cells(blocks.synthesise_cells(footprints, traces, BACKEND), plane_shape, BACKEND)
    assert_allclose(restored, frames, atol=1e-6)


def compute_trace_errors(truth):
    """Return the mean squared errors, at unit noise, of the Haar estimate and of its refinement."""
    noisy = (truth + np.random.default_rng(1).normal(size=truth.shape)).astype(np.float32)
    variance = np.ones_like(noisy)
    pilot, pilot_variance = denoise_traces(noisy, variance, BACKEND)
    refined = refine_transients(noisy, variance, pilot, pilot_variance, BACKEND)
    return np.mean((pilot - truth) ** 2), np.mean((refined - truth) ** 2)


@pytest.mark.parametrize("decay", [0.8, 0.95])
def test_sparse_model_improves_exponential_transients(decay):
    rng = np.random.default_rng(0)
    jumps = (rng.random((40, 300)) < 0.015) * rng.choice([-6, 4, 8], (40, 300))
    haar_error, refined_error = compute_trace_errors(signal.lfilter([1], [1, -decay], jumps))
    assert haar_error < 0.25
    assert refined_error < 0.8 * haar_error


def test_sparse_model_is_rejected_for_oscillations():
    truth = 8 * np.sin(np.arange(300) / np.linspace(10, 30, 40)[:, None])
    haar_error, refined_error = compute_trace_errors(truth)
    assert refined_error < 1.05 * haar_error
