"""Flattened pixel pairs of an image and its reference, with the image's quantisation and clipping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lowlight.artifacts.padding import find_zero_padding
from lowlight.core.types import BoolArray, Float64Array, FloatArray
from lowlight.noise.quantisation import measure_intensity_range

# This many pixels suffice for the early iterations of a fit; only the last iterations use all pixels.
_SUBSAMPLE_SIZE = 2**14


@dataclass(frozen=True, eq=False)
class PixelPairs:
    """The pixels that are valid in both an image and its reference, as 1-D arrays of equal length."""

    image: Float64Array
    reference: Float64Array
    neighbour_mean: Float64Array
    """The reference's mean over the four diagonal neighbours: a similar signal with independent noise."""
    weights: Float64Array
    quantisation_step: float
    """In ADU; 0 if the image is not quantised."""
    clipping_limits: tuple[float, float]
    """The lower and upper values at which the image is clipped, in ADU; infinite where it is not."""

    @classmethod
    def from_planes(
        cls,
        images: Sequence[FloatArray],
        references: Sequence[FloatArray],
        weights: Sequence[FloatArray] | None = None,
    ) -> PixelPairs:
        """Collect the pixels of corresponding planes, excluding NaN, zero padding and zero weights."""
        plane_values = []
        for index, (image, reference) in enumerate(zip(images, references, strict=True)):
            weight = np.ones(image.shape) if weights is None else weights[index]
            valid_mask = np.isfinite(image) & np.isfinite(reference) & (weight > 0)
            valid_mask &= ~find_zero_padding(image, reference)
            planes = image, reference, _compute_neighbour_mean(reference), weight
            plane_values.append([plane[valid_mask] for plane in planes])
        image_values, reference_values, neighbour_mean, weight_values = (
            np.concatenate(column, dtype=np.float64) for column in zip(*plane_values, strict=True)
        )
        step, limits = 0.0, (-math.inf, math.inf)
        if image_values.size:
            weight_values /= weight_values.mean()
            step, limits = estimate_quantisation_step(image_values), detect_clipping_limits(image_values)
        return cls(image_values, reference_values, neighbour_mean, weight_values, step, limits)

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, index: slice | BoolArray) -> PixelPairs:
        image, reference, neighbour_mean, weights = (
            np.ascontiguousarray(values[index])
            for values in (self.image, self.reference, self.neighbour_mean, self.weights)
        )
        return PixelPairs(
            image, reference, neighbour_mean, weights, self.quantisation_step, self.clipping_limits
        )

    @property
    def has_clipping_limit(self) -> bool:
        return any(map(math.isfinite, self.clipping_limits))

    def get_subsample(self) -> PixelPairs:
        """Return about `_SUBSAMPLE_SIZE` pairs, at an odd stride so that they span many columns."""
        return self[:: len(self) // _SUBSAMPLE_SIZE | 1]

    def compute_clipping_signs(self) -> NDArray[np.int8]:
        return compute_clipping_signs(self.image, self.clipping_limits)


def compute_clipping_signs(values: FloatArray, limits: tuple[float, float]) -> NDArray[np.int8]:
    """Return −1 where `values` is at the lower limit, +1 where it is at the upper limit, and 0 elsewhere."""
    return (values >= limits[1]).view(np.int8) - (values <= limits[0]).view(np.int8)


def estimate_quantisation_step(values: Float64Array) -> float:
    """Return the spacing of the lattice on which `values` lie, or 0 if there is none."""
    levels = np.unique(values[:: len(values) // _SUBSAMPLE_SIZE | 1])
    if len(levels) > 1:
        gaps = np.diff(levels)
        unit_gaps = gaps[gaps < 1.5 * gaps.min()]
        step = float(unit_gaps.mean())
        if len(unit_gaps) > len(gaps) / 4 and np.abs(gaps / step - np.rint(gaps / step)).max() < 0.05:
            return step
    return float((levels == np.rint(levels)).all())


def detect_clipping_limits(values: FloatArray) -> tuple[float, float]:
    """Return the minimum and maximum of `values` if more frequent than a noise tail allows, else ∓inf."""
    intensity_range = measure_intensity_range(values)
    if intensity_range is None:
        return -math.inf, math.inf
    # The lower limit often lies in the bulk of a dark background's distribution, so any significant excess
    # over the count of the next value indicates clipping.
    minimum_count = intensity_range.minimum_fraction * len(values)
    is_clipped_below = minimum_count > 8 and (
        minimum_count - 3 * math.sqrt(minimum_count) > np.count_nonzero(values == find_second_minimum(values))
    )
    return (
        intensity_range.minimum if is_clipped_below else -math.inf,
        intensity_range.maximum if intensity_range.is_saturated else math.inf,
    )


def find_second_minimum(values: FloatArray) -> float:
    """Return the smallest of `values` that exceeds their minimum."""
    return float(values[values > values.min()].min())


def _compute_neighbour_mean(reference: FloatArray) -> FloatArray:
    padded = np.pad(reference.astype(float), 1, mode="reflect")
    row_sums = padded[:-2] + padded[2:]
    mean = (row_sums[:, :-2] + row_sums[:, 2:]) / 4
    return np.where(np.isnan(mean), reference, mean)
