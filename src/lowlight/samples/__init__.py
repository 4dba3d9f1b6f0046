"""Synthetic sample images, generated on demand.

Each is a `Stack` of the counts that `CAMERA` records. With ``clean=True`` it is the ground truth instead:
the same scene in the same units, with neither noise nor blur.
"""

import numpy as np

from lowlight.core.dask_source import create_lazy_array
from lowlight.core.stack import Stack
from lowlight.core.types import Array, Float64Array, PixelArray
from lowlight.noise.model import NoiseModel
from lowlight.samples import scenes
from lowlight.samples.movie_source import MovieSource, simulate_exposure
from lowlight.version import __version__

CAMERA = NoiseModel(gain=2.2, offset=100.0, read_noise=2.6)
"""A typical sCMOS camera: 0.45 e⁻/ADU, and 1.2 e⁻ of read noise."""

_PIXEL_SIZE = 0.108  # µm
_VOXEL_SIZE = (0.2, 0.08, 0.08)  # µm
_SKY_PIXEL_SIZE = 0.4  # arcseconds


def cells(clean: bool = False, *, seed: int = 0) -> Stack:
    """Return fluorescent cells, 512 x 512, with about ten photons in a bright pixel."""
    rng = np.random.default_rng(seed)
    layout = [(0.36, 0.33, 0.31), (0.76, 0.72, 0.27), (0.16, 0.86, 0.2), (0.92, 0.14, 0.2)]
    photons = 0.5 + scenes.generate_cells(rng, 512, layout)
    return _create_stack(_simulate_image(photons, None, clean, rng), "YX", (_PIXEL_SIZE,) * 2, ("um",) * 2)


def volume(clean: bool = False, *, seed: int = 0) -> Stack:
    """Return a confocal volume of one cell, 32 x 192 x 192, blurred by `volume_psf`."""
    rng = np.random.default_rng(seed)
    photons = 1 + 0.6 * scenes.generate_cell_volume(rng, (32, 192, 192), _VOXEL_SIZE[0] / _VOXEL_SIZE[1])
    return _create_stack(_simulate_image(photons, volume_psf(), clean, rng), "ZYX", _VOXEL_SIZE, ("um",) * 3)


def volume_psf() -> Stack:
    """Return the PSF of `volume`."""
    z, y, x = np.ogrid[-7:8, -12:13, -12:13]
    variance_scale = 1 + (z / 3) ** 2
    kernel = np.exp(-(y**2 + x**2) / (6 * variance_scale)) / variance_scale**2
    return _create_stack((kernel / kernel.sum()).astype(np.float32), "ZYX", _VOXEL_SIZE, ("um",) * 3)


def stars(clean: bool = False, *, seed: int = 0) -> Stack:
    """Return a short exposure of stars and a galaxy, 512 x 512, blurred by `stars_psf`."""
    rng = np.random.default_rng(seed)
    pixels = _simulate_image(12 + scenes.generate_star_field(rng, 512), stars_psf(), clean, rng)
    return _create_stack(pixels, "YX", (_SKY_PIXEL_SIZE,) * 2, ("arcsec",) * 2)


def stars_psf() -> Stack:
    """Return the PSF of `stars`: a Moffat profile with a FWHM of 4 pixels."""
    y, x = np.ogrid[-15:16, -15:16]
    kernel = (1 + (y**2 + x**2) / 15.4) ** -3
    pixels = (kernel / kernel.sum()).astype(np.float32)
    return _create_stack(pixels, "YX", (_SKY_PIXEL_SIZE,) * 2, ("arcsec",) * 2)


def movie(clean: bool = False, *, seed: int = 0, frames: int = 763_000) -> Stack:
    """Return a lazy movie of a live cell in frames of 256 x 256: 100 GB, generated as it is read."""
    source = MovieSource(frames, CAMERA, clean, seed)
    pixels = create_lazy_array(source, (1, -1, -1), f"sample-movie-{__version__}-{frames}-{seed}-{clean}")
    return _create_stack(pixels, "TYX", (0.05, _PIXEL_SIZE, _PIXEL_SIZE), ("s", "um", "um"))


def _create_stack(pixels: PixelArray, axes: str, scale: tuple[float, ...], units: tuple[str, ...]) -> Stack:
    return Stack(pixels, axes, scale, units, {"axes_source": "the sample"})


def _simulate_image(
    photons: Float64Array, psf: Stack | None, is_clean: bool, rng: np.random.Generator
) -> Array:
    if is_clean:
        return np.asarray(CAMERA.gain * photons + CAMERA.offset, np.float32)
    if psf is not None:
        from scipy.signal import fftconvolve

        kernel = np.asarray(psf.data)
        padded = np.pad(photons, [(size // 2, size // 2) for size in kernel.shape], mode="reflect")
        photons = fftconvolve(padded, kernel, mode="valid")
    return simulate_exposure(photons, CAMERA, rng)
