"""An FFT of real planes, specialised for convolution, that transforms 16 columns at a time.

Convolution requires neither ordered frequencies nor a Hermitian layout. Frequencies therefore stay in the
order that the butterflies produce, and the N real rows are packed into N/2 complex rows by the right-angle
convolution method: z[n] = (x[n] + i·x[n + N/2])·exp(iπn/N). A product of spectra is then a convolution that
is cyclic along X and negacyclic along Y.
"""

import cmath
import math
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from lowlight.core.parallel import map_in_threads
from lowlight.core.types import Float32Array
from lowlight.kernels.convolution_grid import RADICES, find_radices
from lowlight.kernels.jit import compile_inline, compile_kernel
from lowlight.kernels.simd import (
    CACHE_LINE_BYTES,
    LANE_COUNT,
    Index,
    Intrinsic,
    Pointer,
    Vector,
    trace_intrinsic,
)
from lowlight.kernels.simd_access import prefetch_line, split_lanes

type ComplexVector = tuple[Vector, Vector]
type Plan = tuple[NDArray[np.int64], Float32Array]
"""Each stage's (radix, distance between its points, stride in the roots), and the roots of unity."""

POINT_SIZE = 2 * LANE_COUNT
"""The number of floats in one point of a spectrum: 16 real parts, then 16 imaginary parts."""
MIN_THREADED_SIZE = 400_000
"""Below this many elements, starting a thread takes longer than the work that it would do."""
_COLUMN_PASS, _ROW_PASS = 1, 2


class PlaneFFT:
    """The transform for planes of a grid from `lowlight.kernels.convolution_grid.select_grid_shape`."""

    def __init__(self, height: int, width: int):
        half_height = height // 2
        self.shape = height, width
        self.spectrum_size = math.ceil(half_height / LANE_COUNT) * width * POINT_SIZE
        """The number of floats in one spectrum."""
        self.round_trip_gain = half_height * width
        """The factor by which a forward and an inverse transform together scale a plane."""
        phases = np.exp(0.5j * np.pi * np.arange(half_height) / half_height)
        self._phases = phases.astype(np.complex64).view(np.float32)
        self._plans = build_plan(half_height), build_plan(width)

    def transform_forward(self, planes: Float32Array, spectra: Float32Array, worker_count: int = 1) -> None:
        """Write the spectrum of each of `planes` to the start of the corresponding row of `spectra`."""
        self._run_passes(planes, spectra, False, worker_count)

    def transform_inverse(self, spectra: Float32Array, planes: Float32Array, worker_count: int = 1) -> None:
        """Write the inverse transform of `spectra` to `planes`. `spectra` is overwritten."""
        self._run_passes(planes, spectra, True, worker_count)

    def _run_passes(
        self, planes: Float32Array, spectra: Float32Array, is_inverse: bool, worker_count: int
    ) -> None:
        run_partition = partial(_transform_planes, planes, spectra, self._phases, *self._plans, is_inverse)
        if worker_count == 1 or self.spectrum_size < MIN_THREADED_SIZE:
            run_partition(_COLUMN_PASS | _ROW_PASS, 1, 0)
            return
        for pass_mask in (_ROW_PASS, _COLUMN_PASS) if is_inverse else (_COLUMN_PASS, _ROW_PASS):
            map_in_threads(partial(run_partition, pass_mask, worker_count), range(worker_count), worker_count)


@lru_cache(64)
def build_plan(length: int) -> Plan:
    stages, span = [], length
    for radix in find_radices(length):
        stages.append((radix, span // radix, length // span))
        span //= radix
    roots = np.exp(-2j * np.pi * np.arange(length) / length).astype(np.complex64)
    return np.array(stages, np.int64).reshape(-1, 3), roots.view(np.float32)


def load_complex(source: Pointer, offset: Index | int) -> ComplexVector:
    return source.load(offset), source.load(offset + LANE_COUNT)


def store_complex(target: Pointer, offset: Index | int, value: ComplexVector) -> None:
    target.store(offset, value[0])
    target.store(offset + LANE_COUNT, value[1])


def multiply_by_entry(a: ComplexVector, table: Pointer, index: Index, conjugate: bool) -> ComplexVector:
    """Multiply `a` by the complex number ``table[index]``, or by its conjugate."""
    real, imaginary = table.load_broadcast(2 * index), table.load_broadcast(2 * index + 1)
    if conjugate:
        return a[0] * real + a[1] * imaginary, a[1] * real - a[0] * imaginary
    return a[0] * real - a[1] * imaginary, a[1] * real + a[0] * imaginary


def add_and_subtract(a: ComplexVector, b: ComplexVector) -> tuple[ComplexVector, ComplexVector]:
    return (a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])


def _combine_in_quadrature(a: ComplexVector, b: ComplexVector) -> tuple[ComplexVector, ComplexVector]:
    """Return a − ib and a + ib."""
    return (a[0] + b[1], a[1] - b[0]), (a[0] - b[1], a[1] + b[0])


def _compute_dft(points: list[ComplexVector]) -> list[ComplexVector]:
    """Compute the DFT of 2, 4 or an odd number of points."""
    radix = len(points)
    if radix == 2:
        return list(add_and_subtract(*points))
    if radix == 4:
        (a, b), (c, d) = add_and_subtract(*points[::2]), add_and_subtract(*points[1::2])
        (bin0, bin2), (bin1, bin3) = add_and_subtract(a, c), _combine_in_quadrature(b, d)
        return [bin0, bin1, bin2, bin3]
    pairs = [add_and_subtract(points[n], points[-n]) for n in range(1, radix // 2 + 1)]
    real, imaginary = (sum((pair[0][c] for pair in pairs), points[0][c]) for c in (0, 1))
    bins = [(real, imaginary)] * radix
    for k in range(1, radix // 2 + 1):
        roots = [cmath.exp(2j * math.pi * k * n / radix) for n in range(1, len(pairs) + 1)]
        cosines = [[pair[0][c] * root.real for pair, root in zip(pairs, roots, strict=True)] for c in (0, 1)]
        sines = [[pair[1][c] * root.imag for pair, root in zip(pairs, roots, strict=True)] for c in (0, 1)]
        even = sum(cosines[0], points[0][0]), sum(cosines[1], points[0][1])
        odd = sum(sines[0][1:], sines[0][0]), sum(sines[1][1:], sines[1][0])
        bins[k], bins[-k] = _combine_in_quadrature(even, odd)
    return bins


def _make_butterfly(radix: int, is_inverse: bool) -> Intrinsic:
    """Return a decimation-in-frequency butterfly, or its inverse."""

    def apply_butterfly(
        line: Pointer, offset: Index, stride: Index, roots: Pointer, root_step: Index
    ) -> None:
        def apply_twiddles(points: list[ComplexVector]) -> list[ComplexVector]:
            rotated = (
                multiply_by_entry(points[n], roots, root_step * n, is_inverse) for n in range(1, radix)
            )
            return [points[0], *rotated]

        for lanes in split_lanes(line + offset):
            points = [load_complex(lanes, stride * n) for n in range(radix)]
            points = (
                _compute_dft(apply_twiddles(points)) if is_inverse else apply_twiddles(_compute_dft(points))
            )
            for n in range(radix):
                store_complex(lanes, stride * n, points[-n if is_inverse else n])

    return trace_intrinsic(apply_butterfly)


_apply_radix7, _apply_radix5, _apply_radix3, _apply_radix4, _apply_radix2 = (
    _make_butterfly(radix, False) for radix in RADICES
)
_invert_radix7, _invert_radix5, _invert_radix3, _invert_radix4, _invert_radix2 = (
    _make_butterfly(radix, True) for radix in RADICES
)


@compile_kernel
def transform_line(
    line: Float32Array, start: int, stages: NDArray[np.int64], roots: Float32Array, is_inverse: bool
) -> None:
    """Run sixteen 1-D transforms in place, one per lane, on the points from offset `start`."""
    for n in range(len(stages)):
        stage = len(stages) - 1 - n if is_inverse else n
        radix, distance, group_count = stages[stage, 0], stages[stage, 1], stages[stage, 2]
        stride, signed_radix = distance * POINT_SIZE, -radix if is_inverse else radix
        for group in range(group_count):
            for k in range(distance):
                offset, root_step = start + group * radix * stride + k * POINT_SIZE, k * group_count
                if signed_radix == 4:
                    _apply_radix4(line, offset, stride, roots, root_step)
                elif signed_radix == -4:
                    _invert_radix4(line, offset, stride, roots, root_step)
                elif signed_radix == 3:
                    _apply_radix3(line, offset, stride, roots, root_step)
                elif signed_radix == -3:
                    _invert_radix3(line, offset, stride, roots, root_step)
                elif signed_radix == 2:
                    _apply_radix2(line, offset, stride, roots, root_step)
                elif signed_radix == -2:
                    _invert_radix2(line, offset, stride, roots, root_step)
                elif signed_radix == 5:
                    _apply_radix5(line, offset, stride, roots, root_step)
                elif signed_radix == -5:
                    _invert_radix5(line, offset, stride, roots, root_step)
                elif signed_radix == 7:
                    _apply_radix7(line, offset, stride, roots, root_step)
                else:
                    _invert_radix7(line, offset, stride, roots, root_step)


def prefetch_next_strip(plane: Pointer, offset: Index, distance: Index) -> None:
    """Prefetch two rows of the next strip. The CPU does not predict reads of one cache line per row."""
    for row_offset in (offset, offset + distance):
        prefetch_line(plane + (row_offset + LANE_COUNT))


@trace_intrinsic
def _pack_rows(
    plane: Pointer, offset: Index, half_size: Index, phases: Pointer, row: Index,
    line: Pointer, line_offset: Index,
) -> None:  # fmt: skip
    prefetch_next_strip(plane, offset, half_size)
    rows = plane.load(offset), plane.load(offset + half_size)
    store_complex(line, line_offset, multiply_by_entry(rows, phases, row, False))


@trace_intrinsic
def _unpack_rows(
    plane: Pointer, offset: Index, half_size: Index, phases: Pointer, row: Index,
    line: Pointer, line_offset: Index,
) -> None:  # fmt: skip
    prefetch_next_strip(plane, offset, half_size)
    upper, lower = multiply_by_entry(load_complex(line, line_offset), phases, row, True)
    plane.store(offset, upper)
    plane.store(offset + half_size, lower)


@trace_intrinsic
def transpose_block(source: Pointer, source_offset: Index, target: Pointer, target_offset: Index) -> None:
    """Transpose 16 × 16 values. The loads arrange 4 × 4 blocks, which are transposed within 128-bit lanes."""

    def combine(first: Vector, second: Vector, order: tuple[int, ...]) -> Vector:
        return first.shuffle([block + lane for block in range(0, LANE_COUNT, 4) for lane in order], second)

    for x in range(0, LANE_COUNT, 4):
        a, b, c, d = (
            source.load_runs([source_offset + (y * POINT_SIZE + x) for y in range(n, LANE_COUNT, 4)])
            for n in range(4)
        )
        for n in (0, 2):
            upper, lower = (combine(*pair, (n, 16 + n, n + 1, 17 + n)) for pair in ((a, b), (c, d)))
            for k in (0, 1):
                column = combine(upper, lower, (2 * k, 2 * k + 1, 16 + 2 * k, 17 + 2 * k))
                target.store(target_offset + (x + n + k) * POINT_SIZE, column)


@compile_inline
def allocate_line(point_count: int) -> tuple[Float32Array, int]:
    """Return a buffer of zeros, and the offset in it of `point_count` points that start on a cache line."""
    line = np.zeros(point_count * POINT_SIZE + LANE_COUNT, np.float32)
    return line, int(CACHE_LINE_BYTES - np.int64(line.ctypes.data) % CACHE_LINE_BYTES) % CACHE_LINE_BYTES // 4


@compile_kernel
def _transform_columns(
    plane: Float32Array, spectrum: Float32Array, phases: Float32Array, stages: NDArray[np.int64],
    roots: Float32Array, is_inverse: bool, strip_start: int, strip_stop: int,
) -> None:  # fmt: skip
    """Transform a range of 16-column strips along Y, between `plane` and the transposed `spectrum`."""
    half_height, width = plane.shape[0] // 2, plane.shape[1]
    half_size, block_count = half_height * width, (half_height + LANE_COUNT - 1) // LANE_COUNT
    line, start = allocate_line(block_count * LANE_COUNT)
    for x in range(strip_start * LANE_COUNT, strip_stop * LANE_COUNT, LANE_COUNT):
        if is_inverse:
            for n in range(2 * block_count):
                block, component = n // 2, n % 2 * LANE_COUNT
                line_offset = start + block * LANE_COUNT * POINT_SIZE + component
                transpose_block(spectrum, (block * width + x) * POINT_SIZE + component, line, line_offset)
            transform_line(line, start, stages, roots, is_inverse)
            for y in range(half_height):
                _unpack_rows(plane, y * width + x, half_size, phases, y, line, start + y * POINT_SIZE)
        else:
            for y in range(half_height):
                _pack_rows(plane, y * width + x, half_size, phases, y, line, start + y * POINT_SIZE)
            transform_line(line, start, stages, roots, is_inverse)
            for n in range(2 * block_count):
                block, component = n // 2, n % 2 * LANE_COUNT
                line_offset = start + block * LANE_COUNT * POINT_SIZE + component
                transpose_block(line, line_offset, spectrum, (block * width + x) * POINT_SIZE + component)


@compile_kernel
def _transform_planes(
    planes: Float32Array, spectra: Float32Array, phases: Float32Array, column_plan: Plan, row_plan: Plan,
    is_inverse: bool, pass_mask: int, partition_count: int, partition: int,
) -> None:  # fmt: skip
    """Run one partition of the passes in `pass_mask` on each plane."""
    width = planes.shape[2]
    strip_count, block_count = width // LANE_COUNT, (planes.shape[1] // 2 + LANE_COUNT - 1) // LANE_COUNT
    strip_start = partition * strip_count // partition_count
    strip_stop = (partition + 1) * strip_count // partition_count
    block_start = partition * block_count // partition_count
    block_stop = (partition + 1) * block_count // partition_count
    for z in range(len(planes)):
        for current_pass in (_ROW_PASS, _COLUMN_PASS) if is_inverse else (_COLUMN_PASS, _ROW_PASS):
            if current_pass & pass_mask == _COLUMN_PASS:
                stages, roots = column_plan
                _transform_columns(
                    planes[z], spectra[z], phases, stages, roots, is_inverse, strip_start, strip_stop
                )
            elif current_pass & pass_mask == _ROW_PASS:
                stages, roots = row_plan
                for block in range(block_start, block_stop):
                    transform_line(spectra[z], block * width * POINT_SIZE, stages, roots, is_inverse)
