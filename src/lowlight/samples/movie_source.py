"""A synthetic movie of any length, whose frames are generated when they are read."""

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Array, FloatArray, Window
from lowlight.noise.model import NoiseModel
from lowlight.samples import scenes

_FRAME_SIZE = 256
_VESICLE_COUNT = 40
_VESICLE_SIGMA = 1.8  # pixels


def simulate_exposure(
    photons: FloatArray, camera: NoiseModel, rng: np.random.Generator
) -> NDArray[np.uint16]:
    """Return the 16-bit image, in ADU, that `camera` records of the expected `photons`."""
    counts = rng.standard_normal(photons.shape, np.float32) * np.float32(camera.read_noise)
    counts += camera.gain * rng.poisson(photons) + camera.offset
    return np.rint(counts).astype(np.uint16)


class MovieSource:
    """An array source of vesicles moving in a static cell. A frame depends only on its index and `seed`."""

    def __init__(self, frame_count: int, camera: NoiseModel, is_clean: bool, seed: int):
        self.shape = (frame_count, _FRAME_SIZE, _FRAME_SIZE)
        self.dtype = np.dtype(np.float32 if is_clean else np.uint16)
        self._camera, self._is_clean, self._seed = camera, is_clean, seed
        rng = np.random.default_rng(seed)
        cell = scenes.generate_cells(rng, _FRAME_SIZE, [(0.5, 0.5, 0.43)])
        self._static_photons = (0.5 + 0.6 * cell).astype(np.float32)
        self._mean_positions = rng.uniform(0.27 * _FRAME_SIZE, 0.73 * _FRAME_SIZE, (2, _VESICLE_COUNT))
        self._frequencies = rng.uniform(0.005, 0.06, (3, 2, _VESICLE_COUNT))
        self._phases = rng.uniform(0, 2 * np.pi, self._frequencies.shape)
        self._peak_photons = rng.uniform(6, 18, _VESICLE_COUNT).astype(np.float32)

    def __getitem__(self, window: Window) -> Array:
        frame_indices = range(self.shape[0])[window[0]]
        block = np.empty((len(frame_indices), _FRAME_SIZE, _FRAME_SIZE), self.dtype)
        for frame, frame_index in zip(block, frame_indices, strict=True):
            frame[...] = self._generate_frame(frame_index)
        return block[:, window[1], window[2]]

    def _generate_frame(self, frame_index: int) -> Array:
        positions = self._mean_positions + 11 * np.sin(self._frequencies * frame_index + self._phases).sum(0)
        # Distances are clipped at 6 sigmas, because subnormal numbers would slow the matrix product.
        offsets = np.arange(_FRAME_SIZE)[:, None] - positions[:, None]
        distances = np.minimum(np.abs(offsets) / _VESICLE_SIGMA, 6)
        row_profiles, column_profiles = np.exp(-0.5 * distances**2).astype(np.float32)
        photons = self._static_photons + (row_profiles * self._peak_photons) @ column_profiles.T
        if self._is_clean:
            return np.asarray(self._camera.gain * photons + self._camera.offset)
        return simulate_exposure(photons, self._camera, np.random.default_rng([self._seed, frame_index]))
