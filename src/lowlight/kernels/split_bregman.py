"""The updates of the split Bregman terms, each fused into one pass. `backends.Backend` gives the formulas.

The grid's width is a multiple of sixteen. Bregman variables are stored in the order in which they are read.
"""

import math
from collections.abc import Sequence

import numpy as np

from lowlight.core.types import Float32Array, Slices3D
from lowlight.kernels.fft import POINT_SIZE, allocate_line
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import LANE_COUNT, Index, Intrinsic, Pointer, Vector, trace_intrinsic
from lowlight.kernels.simd_access import load_int16, store_int16

_BAND_PASS_TAP = math.sqrt(2) / 4
# The framelet's b has up to 27 bands, so it is stored as int16, in units of the threshold over this.
_INT16_SCALE = 32000


def update_poisson_variables(
    blurred: Float32Array, bregman: Float32Array, window: Slices3D, excess: Float32Array,
    pedestal: Float32Array, inverse_penalty: float,
) -> None:  # fmt: skip
    """Implement `Backend.update_poisson_variables`."""
    z, y, x = (part.start for part in window)
    _update_poisson_variables(blurred, bregman, z, y, x, excess, pedestal, np.float32(inverse_penalty))


@compile_kernel
def _update_poisson_variables(
    blurred: Float32Array, bregman: Float32Array, front: int, top: int, left: int, excess: Float32Array,
    pedestal: Float32Array, inverse_penalty: np.float32,
) -> None:  # fmt: skip
    zero, half = np.float32(0), np.float32(0.5)
    for z in range(excess.shape[0]):
        for y in range(excess.shape[1]):
            row, bregman_row = blurred[front + z, top + y, left:], bregman[z, y]
            excess_row, pedestal_row = excess[z, y], pedestal[z % len(pedestal), y]
            for x in range(len(excess_row)):
                target = row[x] + bregman_row[x]
                t = half * (target + pedestal_row[x] - inverse_penalty)
                product = max(excess_row[x] + pedestal_row[x], zero) * inverse_penalty
                total = np.sqrt(t * t + product) + abs(t)
                split = (total if t >= 0 else product / total) - pedestal_row[x]
                bregman_row[x] = residual = zero if np.isnan(excess_row[x]) else target - split
                row[x] = target - residual - residual


def _make_gradient_update(axis_count: int) -> Intrinsic:
    def update_vector(
        image: Pointer, right_hand_side: Pointer, offset: Index, neighbours: tuple[Index, ...],
        bregman: Pointer, threshold: Vector, buffer: Pointer, x: Index,
    ) -> None:  # fmt: skip
        """Update sixteen voxels. The term for the next column is left in `buffer`, to avoid an overlap."""
        centre, variables = image.load(offset), bregman + offset * axis_count
        next_columns = centre.shuffle(range(1, LANE_COUNT + 1), image.load(neighbours[0]))
        following = [next_columns, *(image.load(neighbour) for neighbour in neighbours[1:axis_count])]
        targets = [value - centre + variables.load(LANE_COUNT * n) for n, value in enumerate(following)]
        magnitude = sum((target * target for target in targets[1:]), targets[0] * targets[0]).sqrt()
        fraction = threshold / magnitude.maximum(threshold)
        terms = [target * (1 - fraction - fraction) for target in targets]
        for n, target in enumerate(targets):
            variables.store(LANE_COUNT * n, target * fraction)
        right_hand_side.store(offset, right_hand_side.load(offset) - sum(terms[1:], terms[0]))
        buffer.store(x + 1, terms[0])
        for neighbour, term in zip(neighbours[1:], terms[1:], strict=False):
            right_hand_side.store(neighbour, right_hand_side.load(neighbour) + term)

    return trace_intrinsic(update_vector)


_update_plane_gradient, _update_volume_gradient = _make_gradient_update(2), _make_gradient_update(3)


@trace_intrinsic
def _add_vector(source: Pointer, offset: Index, target: Pointer, target_offset: Index) -> None:
    target.store(target_offset, target.load(target_offset) + source.load(offset))


@compile_kernel
def update_gradient_variables(
    image: Float32Array, bregman: Float32Array, threshold: float, right_hand_side: Float32Array
) -> None:
    """Implement `Backend.update_gradient_variables`."""
    depth, height, width = image.shape
    buffer = np.empty(width + 1, np.float32)
    for z in range(depth):
        for y in range(height):
            row = (z * height + y) * width
            next_row, next_plane = (
                (z * height + (y + 1) % height) * width,
                ((z + 1) % depth * height + y) * width,
            )
            for x in range(0, width, LANE_COUNT):
                neighbours = (
                    row + (x + LANE_COUNT if x + LANE_COUNT < width else 0),
                    next_row + x,
                    next_plane + x,
                )
                if len(bregman) == 2:
                    _update_plane_gradient(
                        image, right_hand_side, row + x, neighbours, bregman, threshold, buffer, x
                    )
                else:
                    _update_volume_gradient(
                        image, right_hand_side, row + x, neighbours, bregman, threshold, buffer, x
                    )
            buffer[0] = buffer[width]
            for x in range(0, width, LANE_COUNT):
                _add_vector(buffer, x, right_hand_side, row + x)


def _split_bands(before: Vector, centre: Vector, after: Vector) -> list[Vector]:
    """Apply the framelet's three filters."""
    centre_term, neighbour_term = centre * 0.5, (before + after) * 0.25
    return [centre_term + neighbour_term, (after - before) * _BAND_PASS_TAP, centre_term - neighbour_term]


def _merge_bands(low_pass: Vector, band_pass: Vector, high_pass: Vector) -> list[Vector]:
    """Apply the adjoint of `_split_bands`."""
    even, odd = (low_pass - high_pass) * 0.25, band_pass * _BAND_PASS_TAP
    return [even - odd, (low_pass + high_pass) * 0.5, even + odd]


def _make_row_transforms(row_count: int) -> tuple[Intrinsic, Intrinsic]:
    """Return the analysis and synthesis along Y and, for a `row_count` of 9, also along Z."""

    def transform_axes(vectors: Sequence[Vector], is_adjoint: bool) -> list[Vector]:
        transform = _merge_bands if is_adjoint else _split_bands
        result = [vector for n in range(0, row_count, 3) for vector in transform(*vectors[n : n + 3])]
        for n in range(3 if row_count == 9 else 0):
            result[n::3] = transform(*result[n::3])
        return result

    def analyse_rows(image: Pointer, rows: Pointer, x: Index, bands: Pointer, stride: Index) -> None:
        vectors = [(image + x).load(rows.load_index(n)) for n in range(row_count)]
        for n, vector in enumerate(transform_axes(vectors, False)):
            (bands + x + LANE_COUNT).store(stride * n, vector)

    def synthesise_rows(
        right_hand_side: Pointer, rows: Pointer, x: Index, terms: Pointer, stride: Index
    ) -> None:
        vectors = []
        for n in range(row_count):
            before, centre, after = (
                (terms + x).load(stride * (3 * n + k) + (LANE_COUNT + 1 - k)) for k in range(3)
            )
            vectors.append(before + centre + after)
        for n, vector in enumerate(transform_axes(vectors, True)):
            target = right_hand_side + x + rows.load_index(n)
            target.store(0, target.load() + vector)

    return trace_intrinsic(analyse_rows), trace_intrinsic(synthesise_rows)


_analyse_plane_rows, _synthesise_plane_rows = _make_row_transforms(3)
_analyse_volume_rows, _synthesise_volume_rows = _make_row_transforms(9)


@trace_intrinsic
def _shrink_bands(
    bands: Pointer, offset: Index, bregman: Pointer, bregman_offset: Index, first_limit: Vector,
    threshold: Vector, terms: Pointer, term_offset: Index, stride: Index,
) -> None:  # fmt: skip
    """Analyse along X, update b, and store the synthesis of d − b − Wu for each of three adjacent columns."""
    changes, step, scale = [], threshold * (1 / _INT16_SCALE), _INT16_SCALE / threshold
    for n, band in enumerate(_split_bands(*((bands + offset).load(LANE_COUNT + k) for k in (-1, 0, 1)))):
        variables = bregman + (bregman_offset + LANE_COUNT // 2 * n)
        previous, limit = load_int16(variables), step.make_constant(_INT16_SCALE) if n else first_limit
        residual = store_int16(variables, (band * scale + previous).maximum(0 - limit).minimum(limit))
        changes.append((previous - residual - residual) * step)
    for n, term in enumerate(_merge_bands(*changes)):
        (terms + term_offset + LANE_COUNT).store(stride * n, term)


@compile_kernel
def update_framelet_variables(
    image: Float32Array, bregman: Float32Array, threshold: float, right_hand_side: Float32Array
) -> None:
    """Implement `Backend.update_framelet_variables`, as u + Wᵀ(d − b − Wu), one row at a time."""
    depth, height, width = image.shape
    row_count, stride, bregman_offset = len(bregman) // 3, width + 2 * LANE_COUNT, 0
    # Each row has one more vector on each side, whose nearest column repeats the opposite edge.
    buffer, start = allocate_line(4 * row_count * stride // POINT_SIZE + 1)
    scratch = buffer[start : start + 4 * row_count * stride].reshape(-1, stride)
    bands, terms, first, last = scratch[:row_count], scratch[row_count:], LANE_COUNT, LANE_COUNT + width - 1
    rows = np.empty(row_count, np.int64)
    for z in range(depth):
        for y in range(height):
            for n in range(row_count):
                plane = (z + n // 3 - 1) % depth if row_count == 9 else z
                rows[n] = (plane * height + (y + n % 3 - 1) % height) * width
            for x in range(0, width, LANE_COUNT):
                if row_count == 3:
                    _analyse_plane_rows(image, rows, x, bands, stride)
                else:
                    _analyse_volume_rows(image, rows, x, bands, stride)
            for n in range(row_count):
                bands[n, first - 1], bands[n, last + 1] = bands[n, last], bands[n, first]
                first_limit = float(_INT16_SCALE) if n else 0.0  # the low-pass band is not penalised
                for x in range(0, width, LANE_COUNT):
                    _shrink_bands(
                        bands, n * stride + x, bregman, bregman_offset, first_limit, threshold,
                        terms, 3 * n * stride + x, stride,
                    )  # fmt: skip
                    bregman_offset += 3 * LANE_COUNT // 2
                terms[3 * n, last + 1], terms[3 * n + 2, first - 1] = (
                    terms[3 * n, first],
                    terms[3 * n + 2, last],
                )
            row = rows[row_count // 2]
            for x in range(0, width, LANE_COUNT):
                _add_vector(image, row + x, right_hand_side, row + x)
                if row_count == 3:
                    _synthesise_plane_rows(right_hand_side, rows, x, terms, stride)
                else:
                    _synthesise_volume_rows(right_hand_side, rows, x, terms, stride)


@trace_intrinsic
def _project_vector(image: Pointer, bregman: Pointer, right_hand_side: Pointer, offset: Index) -> None:
    target = image.load(offset) + bregman.load(offset)
    bregman.store(offset, target.minimum(0))
    right_hand_side.store(offset, right_hand_side.load(offset) + abs(target))


@compile_kernel
def update_non_negative_variables(
    image: Float32Array, bregman: Float32Array, right_hand_side: Float32Array
) -> None:
    """Implement `Backend.update_non_negative_variables`."""
    for offset in range(0, image.size, LANE_COUNT):
        _project_vector(image, bregman, right_hand_side, offset)
