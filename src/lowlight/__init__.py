"""Restore photon-limited microscopy and astronomy images.

Names are imported on first use, so that ``import lowlight`` loads neither Numba nor Qt.
"""

from lowlight.version import __version__ as __version__
lazy from lowlight.api import psf
lazy from lowlight.api.anscombe import anscombe, inverse_anscombe
lazy from lowlight.api.calibrate import calibrate
lazy from lowlight.api.deconvolve import deconvolve
lazy from lowlight.api.defects import Defects, detect_defects
lazy from lowlight.api.denoise import denoise
lazy from lowlight.api.estimate import estimate_noise
lazy from lowlight.api.reference import log_likelihood
lazy from lowlight.api.simulate import simulate
lazy from lowlight.core.diagnostics import LowlightWarning
lazy from lowlight.core.progress import ExecutionContext
lazy from lowlight.core.stack import Stack
lazy from lowlight.deconvolution.base import Deconvolver
lazy from lowlight.formats import read, write
lazy from lowlight.noise.model import Correlation, NoiseModel, load_models
lazy from lowlight.restoration import Method, Tile, TileRequirements
lazy from lowlight.sparse.dictionary import Dictionary

__all__ = [
    "Correlation",
    "Deconvolver",
    "Defects",
    "Dictionary",
    "ExecutionContext",
    "LowlightWarning",
    "Method",
    "NoiseModel",
    "Stack",
    "Tile",
    "TileRequirements",
    "anscombe",
    "calibrate",
    "deconvolve",
    "denoise",
    "detect_defects",
    "estimate_noise",
    "inverse_anscombe",
    "load_models",
    "log_likelihood",
    "psf",
    "read",
    "simulate",
    "write",
]
