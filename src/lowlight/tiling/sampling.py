"""Selection of a bounded sample that holds signal. It depends only on the pixel values and the layout."""

import math
from collections.abc import Iterator

import numpy as np

from lowlight.core.slices import get_window_size, intersect_windows, make_window
from lowlight.core.types import FloatArray, Shape3D, Window
from lowlight.tiling.dataset import Dataset
from lowlight.tiling.layout import Layout, select_grid_cells

# The search reads at most this many probes, which cover a plane of 4096 x 4096, and this many voxels.
_MAX_PROBE_COUNT, _MAX_PROBE_VOXEL_COUNT = 256, 2**25
# If the probes cannot reach every independent image, they stay in this many: a lazy input may compute a
# whole image for each. They find a run of 3 % of the images, and every sample of a channel shares them.
_MAX_PROBED_IMAGE_COUNT = 56
# A probe has at most this many planes, so that the budget covers the field of a deep stack.
_MAX_PROBE_DEPTH = 4
# Once a window with signal is known, the search reads this many more probes per requested window.
_EXTRA_PROBES_PER_WINDOW = 8
# Signal is tested on the means of square cells of this side, in pixels.
_CELL_SIDE = 8
# In standard errors. Noise exceeds it in about one of 10⁷ cells, and an isolated hot pixel reaches only 1.
_MIN_SIGNIFICANCE = 5.5
_CONSTANT_SCORE = -1


def select_sample_windows(dataset: Dataset, channel_index: int, shape: Shape3D, count: int) -> list[Window]:
    """Return image windows of one channel that hold signal, wherever the specimen lies.

    Parameters
    ----------
    dataset : Dataset
    channel_index : int
    shape : tuple of int
        The approximate depth, rows and columns of a window.
    count : int
        The maximum number of windows.

    Returns
    -------
    list of tuple of slice
        At least one window; all have the same shape. They are those of `Layout.get_sample_windows` if at
        least half of those hold signal. Otherwise they are the windows with signal that a bounded search
        finds, or else windows that are not constant.
    """
    layout = dataset.layout
    windows = layout.get_sample_windows(channel_index, shape, count)
    if len(windows) == 1 == layout.image_count and get_window_size(windows[0]) == math.prod(
        layout.image_shape
    ):
        return windows
    scores = [compute_signal_score(dataset.read_block(window)) for window in windows]
    if 2 * sum(score > 0 for score in scores) >= len(windows):
        return [window for window, score in zip(windows, scores, strict=True) if score != _CONSTANT_SCORE]

    candidates = list(zip(windows, scores, strict=True))
    signal_count, extra_probe_count = sum(score > 0 for score in scores), 0
    z, y, x = (part.stop - part.start for part in layout.get_spatial_slices(windows[0]))
    for probe, window in _iterate_probes(layout, channel_index, (z, y, x), count):
        if signal_count >= count or extra_probe_count >= _EXTRA_PROBES_PER_WINDOW * count:
            break
        if not any(_is_duplicate(window, other) for other, score in candidates if score > 0):
            candidates.append((window, compute_signal_score(dataset.read_block(probe))))
            signal_count += candidates[-1][1] > 0
            extra_probe_count += signal_count > 0

    # A window with a tenth of the best one's signal holds only the specimen's edge.
    max_score = max(score for _, score in candidates)
    selected: list[Window] = []
    for window, score in sorted(candidates, key=lambda candidate: -candidate[1]):
        if score >= min(max_score, max_score / 10) and len(selected) < count:
            selected += [] if any(_is_duplicate(window, other) for other in selected) else [window]
    return selected


def read_samples(dataset: Dataset, channel_index: int, shape: Shape3D, count: int) -> list[FloatArray]:
    """Return the (depth, rows, columns) blocks at `select_sample_windows`, in the image's units."""
    return [
        dataset.read_block(window) for window in select_sample_windows(dataset, channel_index, shape, count)
    ]


def compute_signal_score(block: FloatArray) -> int:
    """Return the number of cells of `block` whose mean differs significantly from the median cell's.

    The noise is measured from differences of adjacent pixels, so no model is required. Cells that hold a
    missing pixel or padding are ignored. A block with no two different values has the score -1.
    """
    if not np.fmin.reduce(block, axis=None) < np.fmax.reduce(block, axis=None):
        return _CONSTANT_SCORE
    block = block if block.shape[2] >= block.shape[1] else block.swapaxes(1, 2)
    depth, rows, columns = block.shape
    cell_rows, cell_columns = min(rows, _CELL_SIDE), min(columns, _CELL_SIDE)
    if cell_columns < 2:
        return 0
    cells = block[:, : rows - rows % cell_rows, : columns - columns % cell_columns].astype(np.float64)
    cells = cells.reshape(depth, rows // cell_rows, cell_rows, -1, cell_columns)
    with np.errstate(over="ignore", invalid="ignore"):
        differences = np.diff(cells, axis=4)
        means = np.einsum("zyixj->zyx", cells) / (cell_rows * cell_columns)
        variances = np.einsum("zyixj,zyixj->zyx", differences, differences) / (
            2 * cell_rows * (cell_columns - 1)
        )
    # A cell beside a constant one may be partly padding.
    is_constant = np.pad(variances == 0, [(0, 0), (1, 1), (1, 1)])
    is_near_constant = is_constant[:, :-2] | is_constant[:, 1:-1] | is_constant[:, 2:]
    is_near_constant = is_near_constant[..., :-2] | is_near_constant[..., 1:-1] | is_near_constant[..., 2:]
    is_valid = np.isfinite(variances) & ~is_near_constant
    if not is_valid.any():
        return 0
    means, variances = means[is_valid], variances[is_valid]
    standard_errors = np.sqrt(np.maximum(variances, np.median(variances)) / (cell_rows * cell_columns))
    return int(np.count_nonzero(np.abs(means - np.median(means)) > _MIN_SIGNIFICANCE * standard_errors))


def _is_duplicate(window: Window, other: Window) -> bool:
    return 2 * get_window_size(intersect_windows(window, other)) > get_window_size(window)


def _iterate_probes(
    layout: Layout, channel_index: int, shape: Shape3D, count: int
) -> Iterator[tuple[Window, Window]]:
    """Yield each probe with the window of `shape` that is centred on it."""
    probe_shape = (min(shape[0], _MAX_PROBE_DEPTH), *shape[1:])
    limits = layout.image_shape
    cell_counts = [math.ceil(limit / size) for limit, size in zip(limits, probe_shape, strict=True)]
    probe_count = min(_MAX_PROBE_COUNT, max(_MAX_PROBE_VOXEL_COUNT // math.prod(probe_shape), count))
    cells = select_grid_cells([layout.image_count, *cell_counts], probe_count)
    if layout.image_count > _MAX_PROBE_COUNT:
        image_indices = list(dict.fromkeys(cell[0] for cell in cells))[:_MAX_PROBED_IMAGE_COUNT]
        cells = [cell for cell in cells if cell[0] in image_indices]
    # A first, sparse pass finds a large specimen early. The second is in storage order, which reads faster.
    first_pass_count = _EXTRA_PROBES_PER_WINDOW * count
    for image_index, *cell in cells[:first_pass_count] + sorted(cells[first_pass_count:]):
        centres = [
            (index + 0.5) * limit / n for index, limit, n in zip(cell, limits, cell_counts, strict=True)
        ]
        probe, window = (
            layout.get_window(channel_index, image_index, _get_window_at(centres, sizes, limits))
            for sizes in (probe_shape, shape)
        )
        yield probe, window


def _get_window_at(centres: list[float], sizes: Shape3D, limits: Shape3D) -> Window:
    triples = zip(centres, sizes, limits, strict=True)
    return make_window((min(max(round(centre - n / 2), 0), limit - n) for centre, n, limit in triples), sizes)
