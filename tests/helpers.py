"""Scenes that tests of several packages share."""

import numpy as np
from scipy import ndimage


def make_blobs(shape, peak=40.0, seed=0):
    """Return a smooth scene of any shape, from a tenth of `peak` photons up to `peak`."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 3, mode="wrap")
    return peak * (0.1 + 0.9 * (np.maximum(field, 0) / field.max()))
