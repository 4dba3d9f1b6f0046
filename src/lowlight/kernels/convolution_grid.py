"""The grid of an FFT convolution. Every backend uses these shapes, so that their results agree."""

import math
from collections.abc import Sequence
from itertools import count

from lowlight.core.types import Shape3D

RADICES = (7, 5, 3, 4, 2)
"""The factors of the lengths that the FFTs support, in the order of their stages."""
# The CPU transforms pairs of rows, and vectors of sixteen columns.
_ROW_MULTIPLE, _COLUMN_MULTIPLE = 2, 16


def find_radices(length: int) -> list[int]:
    """Return the `RADICES` that divide `length`, with their multiplicity."""
    radices = []
    for radix in RADICES:
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices


def find_fast_length(min_length: int, multiple: int = 1) -> int:
    """Return the smallest product of `multiple` and `RADICES` that is at least `min_length`."""
    lengths = count(math.ceil(min_length / multiple))
    return multiple * next(length for length in lengths if math.prod(find_radices(length)) == length)


def select_grid_shape(
    psf_shape: Sequence[int], image_shape: Sequence[int], transforms_depth: bool
) -> Shape3D:
    """Return the smallest supported grid that holds every voxel within the PSF's support of the image.

    Parameters
    ----------
    psf_shape, image_shape : sequence of int
        (depth, rows, columns).
    transforms_depth : bool
        Whether the depth must also be a length that the FFT supports.
    """
    depth, height, width = (
        size + psf_size - 1 for size, psf_size in zip(image_shape, psf_shape, strict=True)
    )
    return (
        find_fast_length(depth) if transforms_depth else depth,
        find_fast_length(height, _ROW_MULTIPLE),
        find_fast_length(width, _COLUMN_MULTIPLE),
    )


class ConvolutionGrid:
    """The shapes and windows of a `lowlight.backends.LinearOperator` that convolves a periodic grid.

    If `grid_shape` is smaller than ``image_shape + psf_shape - 1``, the image is centred and the blur wraps.
    """

    def __init__(self, psf_shape: Sequence[int], image_shape: Sequence[int], grid_shape: Sequence[int]):
        sizes = list(zip(psf_shape, image_shape, grid_shape, strict=True))
        if any(max(psf_size, size) > grid_size for psf_size, size, grid_size in sizes):
            raise ValueError(
                f"grid_shape {tuple(grid_shape)} must hold the image {tuple(image_shape)} "
                f"and the PSF {tuple(psf_shape)}"
            )
        self.input_shape: Shape3D = (grid_shape[0], grid_shape[1], grid_shape[2])
        self.output_shape: Shape3D = (image_shape[0], image_shape[1], image_shape[2])
        starts = [min(psf_size - 1, grid_size - size) // 2 for psf_size, size, grid_size in sizes]
        z, y, x = (slice(start, start + size) for start, size in zip(starts, image_shape, strict=True))
        self.observed_window = z, y, x
        self.margins = [
            (window.start, size - window.stop)
            for window, size in zip(self.observed_window, grid_shape, strict=True)
        ]
