"""The geometry of a patch filter: the positions of its patches, and the window in which they are matched."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Float32Array, Shape3D, Slices3D
from lowlight.kernels.constants import INDEX_BIT_COUNT, SEARCH_BLOCK_SHAPE


@dataclass(frozen=True)
class SearchWindow:
    """The candidates of block matching around a reference patch.

    Attributes
    ----------
    plane_radius : int
        The window has ``2 * plane_radius + 1`` planes.
    row_block_count, column_block_count : int
        The window's height and width, in units of `SEARCH_BLOCK_SHAPE`.
    distance_penalty : float
        Added to a candidate's mean squared difference per pixel of displacement. It also breaks ties.
    """

    plane_radius: int
    row_block_count: int
    column_block_count: int
    distance_penalty: float = 1e-6

    @property
    def shape(self) -> Shape3D:
        """The number of candidates along Z, Y and X."""
        height, width = SEARCH_BLOCK_SHAPE
        return 2 * self.plane_radius + 1, height * self.row_block_count, width * self.column_block_count

    @property
    def radius(self) -> Shape3D:
        """The largest displacement along Z, Y and X, which is also the reference's index in the window."""
        depth, height, width = self.shape
        return depth // 2, height // 2, width // 2


@dataclass(frozen=True, eq=False)
class PatchGrid:
    """The reference patches that cover a padded image. Create it with `build_patch_grid`."""

    image_shape: Shape3D
    padded_shape: Shape3D
    margins: tuple[tuple[int, int], ...]
    """The padding before and after each axis."""
    image_window: Slices3D
    """The region of the padded image that holds the image."""
    patch_shape: Shape3D
    step: Shape3D
    search_window: SearchWindow | None
    planes: NDArray[np.int64]
    """The Z coordinates of the patches' corners in the padded image; `rows` and `columns` likewise."""
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]

    def validate_arrays(self, **arrays: object) -> None:
        """Reject arrays whose shape is not `padded_shape`, because the kernels do not check bounds."""
        for name, array in arrays.items():
            if array is not None and (shape := tuple(getattr(array, "shape", ()))) != self.padded_shape:
                raise ValueError(f"{name} must have the padded shape {self.padded_shape}, but has {shape}")


@lru_cache(maxsize=64)
def build_patch_grid(
    image_shape: tuple[int, ...],
    patch_shape: Shape3D,
    step: Shape3D,
    search_window: SearchWindow | None = None,
) -> PatchGrid:
    """Compute the positions of the patches that cover an image, and the padding that they require.

    Parameters
    ----------
    image_shape : tuple of int
        (depth, rows, columns) before padding.
    patch_shape : tuple of int
        Powers of two up to 16, with at least 4 rows and columns. The depth is reduced to fit the image.
    step : tuple of int
        The distance between patches. With `search_window`, the step along X must be half the patch width.
    search_window : SearchWindow, optional
        The window for block matching.
    """
    depth, height, width = image_shape
    patch_depth = min(patch_shape[0], 1 << (depth.bit_length() - 1))
    radius = search_window.radius if search_window else (0, 0, 0)
    # The first patch overlaps the image by one step, and its search window extends beyond it.
    top, left = (patch_shape[axis] - step[axis] + radius[axis] for axis in (1, 2))
    bottom, right = (patch_shape[axis] + radius[axis] for axis in (1, 2))
    last_plane, plane_step = depth - patch_depth, min(step[0], max(patch_depth // 2, 1))
    return PatchGrid(
        image_shape=(depth, height, width),
        padded_shape=(depth, top + height + bottom, left + width + right),
        margins=((0, 0), (top, bottom), (left, right)),
        image_window=(slice(0, depth), slice(top, top + height), slice(left, left + width)),
        patch_shape=(patch_depth, patch_shape[1], patch_shape[2]),
        step=step,
        search_window=search_window,
        planes=np.array([*range(0, last_plane, plane_step), last_plane]),
        rows=np.arange(radius[1], top + height, step[1]),
        columns=np.arange(radius[2], left + width, step[2]),
    )


@lru_cache(maxsize=64)
def compute_search_tables(grid: PatchGrid) -> tuple[NDArray[np.int64], Float32Array]:
    """Return the flat displacement of each block of 9 × 16 candidates, and each candidate's penalty."""
    window = grid.search_window
    if window is None:
        raise ValueError("grid.search_window must be set for block matching, but is None")
    if (candidate_count := math.prod(window.shape)) > 2**INDEX_BIT_COUNT:
        raise ValueError(
            f"search_window must have at most {2**INDEX_BIT_COUNT} candidates, but has {candidate_count}"
        )
    block_height, block_width = SEARCH_BLOCK_SHAPE
    corners = np.mgrid[: window.shape[0], : window.shape[1] : block_height, : window.shape[2] : block_width]
    z, y, x = (
        corner.reshape(-1, 1, 1) - radius for corner, radius in zip(corners, window.radius, strict=True)
    )
    dy, dx = np.ogrid[:block_height, :block_width]
    distances = np.sqrt(z**2 + (y + dy) ** 2 + (x + dx) ** 2)
    penalties = (window.distance_penalty * math.prod(grid.patch_shape) * distances).astype(np.float32)
    _, height, width = grid.padded_shape
    return ((z * height + y) * width + x).ravel(), penalties


def compute_tapers(grid: PatchGrid, kaiser_beta: float) -> list[Float32Array]:
    """Return the Kaiser window over a patch of `grid`, as one factor per axis."""
    return [np.kaiser(size, kaiser_beta * (size > 2)).astype(np.float32) for size in grid.patch_shape]
