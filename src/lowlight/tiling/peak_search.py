"""A bounded search of a large plane for its brightest sources."""

from itertools import product

import numpy as np

from lowlight.core.slices import make_window
from lowlight.core.types import FloatArray, Window
from lowlight.tiling.dataset import Dataset

# Peaks are searched in this many pixels per side of one plane, in cells of this side.
_MAX_SEARCH_SIDE, _CELL_SIDE = 4096, 512
_PEAK_COUNT, _PEAK_WINDOW_SIDE = 8, 64


def read_brightest_windows(dataset: Dataset, sample_window: Window) -> list[FloatArray]:
    """Read small windows around the brightest sources of the plane that contains `sample_window`.

    A sample covers a few percent of a large plane, so it usually misses the few stars that saturate.

    Returns
    -------
    list of ndarray
        Each of shape (rows, columns), with NaN at missing pixels.
    """
    layout = dataset.layout
    depth_index, plane_shape = layout.get_spatial_slices(sample_window)[0].start, layout.image_shape[1:]

    def get_window(starts: list[int], side: int) -> Window:
        sizes = [min(side, size) for size in plane_shape]
        starts = [
            int(np.clip(*bounds))
            for bounds in zip(starts, (0, 0), np.subtract(plane_shape, sizes), strict=True)
        ]
        return layout.replace_spatial_slices(sample_window, make_window([depth_index, *starts], [1, *sizes]))

    margins = [max(size - _MAX_SEARCH_SIDE, 0) // 2 for size in plane_shape]
    ranges = [
        range(margin, size - margin, _CELL_SIDE) for margin, size in zip(margins, plane_shape, strict=True)
    ]
    peaks = []
    for starts in product(*ranges):
        window = get_window(list(starts), _CELL_SIDE)
        cell = np.asarray(dataset.read_auxiliary(dataset.source, window))[0]
        # The minimum of two diagonal neighbours ignores hot pixels. Every plateau of 3 × 3 pixels has a pair.
        eroded = np.minimum(cell[:-1:2, :-1:2], cell[1::2, 1::2])
        if eroded.size and np.isfinite(value := np.fmax.reduce(eroded, None)):
            y, x = np.unravel_index((eroded == value).argmax(), eroded.shape)
            _, rows, columns = layout.get_spatial_slices(window)
            peaks.append((float(value), rows.start + 2 * int(y), columns.start + 2 * int(x)))
    radius = _PEAK_WINDOW_SIDE // 2
    return [
        dataset.read_block(get_window([y - radius, x - radius], _PEAK_WINDOW_SIDE))[0]
        for _, y, x in sorted(set(peaks), reverse=True)[:_PEAK_COUNT]
    ]
