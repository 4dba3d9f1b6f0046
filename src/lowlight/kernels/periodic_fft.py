"""The FFT of a real volume that is periodic along every axis, and the normal equations that it diagonalises.

`lowlight.kernels.fft` is negacyclic along Y, which a periodic prior is not. Here even and odd rows are packed
into N/2 complex rows Z, and the N/2 + 1 frequencies along Y are 2·X[k] = S + t[k]·D, where
S, D = Z[k] ± conj(Z[N/2 − k]) and t[k] = −i·exp(−2πik/N).
"""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lowlight.core.parallel import map_in_threads
from lowlight.core.types import Float32Array, FloatArray, Shape3D
from lowlight.kernels.convolution_grid import select_grid_shape
from lowlight.kernels.fft import (
    POINT_SIZE,
    Plan,
    add_and_subtract,
    allocate_line,
    build_plan,
    load_complex,
    multiply_by_entry,
    prefetch_next_strip,
    store_complex,
    transform_line,
    transpose_block,
)
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import (
    CACHE_LINE_BYTES,
    LANE_COUNT,
    Index,
    Intrinsic,
    Pointer,
    allocate_aligned,
    trace_intrinsic,
)


class PeriodicFFT:
    """The transform of a grid from `select_grid_shape`. It is unnormalised, with a gain of 2."""

    def __init__(self, shape: Shape3D, transforms_depth: bool, worker_count: int):
        depth, height, self._width = shape
        if (supported_shape := select_grid_shape((1, 1, 1), shape, transforms_depth)) != shape:
            raise ValueError(f"grid_shape must be a supported one, like {supported_shape}, not {shape}")
        self._worker_count, self._block_count = worker_count, height // 2 // LANE_COUNT + 1
        self._plans = (
            build_plan(depth if transforms_depth else 1),
            build_plan(height // 2),
            build_plan(shape[2]),
        )
        frequencies = np.arange(height // 2 + 1)
        self._twiddles = (
            (-1j * np.exp(-2j * np.pi * frequencies / height)).astype(np.complex64).view(np.float32)
        )
        # The offset at which the butterflies leave each frequency: its digits are reversed.
        self._offsets = np.zeros_like(frequencies, np.int64)
        for radix, distance, group_count in self._plans[1][0]:
            self._offsets += frequencies // group_count % radix * distance * POINT_SIZE

    def allocate_spectra(self, plane_count: int) -> Float32Array:
        # One more point per plane keeps the same frequency of all planes from mapping to one cache set.
        return allocate_aligned(plane_count, (self._block_count * self._width + 1) * POINT_SIZE)

    def transform(self, planes: Float32Array, spectra: Float32Array, is_inverse: bool) -> None:
        """Write the transform of `planes` to `spectra` or, overwriting `spectra`, the inverse to `planes`."""
        depth_plan, column_plan, row_plan = self._plans
        passes = [
            (partial(_transform_columns, planes, spectra, self._twiddles, self._offsets, column_plan),
             self._width // LANE_COUNT),
            (partial(_transform_rows, spectra, self._width, row_plan, depth_plan), self._block_count),
        ]  # fmt: skip
        for run_pass, count in reversed(passes) if is_inverse else passes:
            bounds = [n * count // self._worker_count for n in range(self._worker_count + 1)]
            tasks = [partial(run_pass, is_inverse, *bounds[n : n + 2]) for n in range(self._worker_count)]
            map_in_threads(lambda task: task(), tasks, self._worker_count)


class FFTNormalEquations:
    """Implements `lowlight.backends.NormalEquations`; see `Backend.create_normal_equations`."""

    def __init__(
        self, psf: Float32Array, gram_kernel: Float32Array, grid_shape: Shape3D, worker_count: int = 1
    ):
        transforms_depth = max(len(psf), len(gram_kernel)) > 1
        self._shape, self._fft = grid_shape, PeriodicFFT(grid_shape, transforms_depth, worker_count)
        kernel_shape = grid_shape if transforms_depth else (1, *grid_shape[1:])
        self._transfer, gram = (self._transform_kernel(kernel, kernel_shape) for kernel in (psf, gram_kernel))
        transfer, gram = (array.reshape(-1, 2, LANE_COUNT) for array in (self._transfer, gram))
        eigenvalues = np.square(transfer[:, 0]) + np.square(transfer[:, 1]) + gram[:, 0]
        self._scale = np.float32(1 / (2 * math.prod(kernel_shape)))
        # The lanes that pad a spectrum have eigenvalues of 0, and hold 0.
        self._inverse_eigenvalues = self._scale / np.maximum(eigenvalues, np.float32(1e-20))
        self._spectra = [self._fft.allocate_spectra(grid_shape[0]) for _ in range(2)]

    def _transform_kernel(self, kernel: FloatArray, shape: tuple[int, ...]) -> Float32Array:
        wrapped, spectra = allocate_aligned(*shape), self._fft.allocate_spectra(shape[0])
        indices = (
            (np.arange(size) - size // 2) % length for size, length in zip(kernel.shape, shape, strict=True)
        )
        np.add.at(wrapped, np.ix_(*indices), kernel / np.float32(2))
        self._fft.transform(wrapped, spectra, False)
        return spectra

    def apply_blur(self, image: Float32Array) -> Float32Array:
        blurred, spectra = allocate_aligned(*self._shape, zero_fill=False), self._spectra[0]
        self._fft.transform(np.ascontiguousarray(image), spectra, False)
        _multiply_spectra(spectra, self._transfer)
        self._fft.transform(blurred, spectra, True)
        blurred *= self._scale
        return blurred

    def solve(self, data_side: Float32Array, prior_side: Float32Array) -> tuple[Float32Array, Float32Array]:
        data_spectra, prior_spectra = self._spectra
        self._fft.transform(data_side, data_spectra, False)
        self._fft.transform(prior_side, prior_spectra, False)
        _solve_spectra(data_spectra, prior_spectra, self._transfer, self._inverse_eigenvalues)
        if prior_side.ctypes.data % CACHE_LINE_BYTES:  # each strip would read twice as many cache lines
            prior_side = allocate_aligned(*self._shape, zero_fill=False)
        self._fft.transform(prior_side, prior_spectra, True)
        self._fft.transform(data_side, data_spectra, True)
        return prior_side, data_side


@trace_intrinsic
def _copy_point(
    source: Pointer,
    offset: Index,
    distance: Index,
    target: Pointer,
    target_offset: Index,
    target_distance: Index,
) -> None:
    """Copy a point whose imaginary parts follow its real parts at a given distance."""
    target.store(target_offset, source.load(offset))
    target.store(target_offset + target_distance, source.load(offset + distance))


def _make_pair_converter(is_inverse: bool) -> Intrinsic:
    def convert_pair(
        line: Pointer, sources: tuple[Index, ...], targets: tuple[Index, ...], twiddles: Pointer, k: Index
    ) -> None:
        first, (real, imaginary) = (load_complex(line, offset) for offset in sources)
        total, difference = add_and_subtract(first, (real, 0 - imaginary))
        low, high = add_and_subtract(total, multiply_by_entry(difference, twiddles, k, is_inverse))
        store_complex(line, targets[1], (high[0], 0 - high[1]))
        store_complex(line, targets[0], low)

    return trace_intrinsic(convert_pair)


_prefetch_rows = trace_intrinsic(prefetch_next_strip)
_unpack_frequencies, _pack_frequencies = _make_pair_converter(False), _make_pair_converter(True)


@compile_kernel
def _transform_columns(
    planes: Float32Array, spectra: Float32Array, twiddles: Float32Array, offsets: NDArray[np.int64],
    plan: Plan, is_inverse: bool, strip_start: int, strip_stop: int,
) -> None:  # fmt: skip
    """Transform a range of 16-column strips along Y, between `planes` and the transposed `spectra`."""
    half_height, width = planes.shape[1] // 2, planes.shape[2]
    block_count, block_size = half_height // LANE_COUNT + 1, LANE_COUNT * POINT_SIZE
    line, packed = allocate_line(2 * block_count * LANE_COUNT)
    unpacked = packed + block_count * block_size
    for z in range(len(planes)):
        plane, spectrum = planes[z], spectra[z]
        for x in range(strip_start * LANE_COUNT, strip_stop * LANE_COUNT, LANE_COUNT):
            if not is_inverse:
                for y in range(half_height):
                    _prefetch_rows(plane, 2 * y * width + x, width)
                    _copy_point(plane, 2 * y * width + x, width, line, packed + y * POINT_SIZE, LANE_COUNT)
                transform_line(line, packed, plan[0], plan[1], is_inverse)
                for k in range(half_height // 2 + 1):
                    sources = packed + offsets[k], packed + offsets[half_height - k]
                    targets = unpacked + k * POINT_SIZE, unpacked + (half_height - k) * POINT_SIZE
                    _unpack_frequencies(line, sources, targets, twiddles, k)
            for n in range(2 * block_count):
                block, component = n // 2, n % 2 * LANE_COUNT
                line_offset = unpacked + block * block_size + component
                offset = (block * width + x) * POINT_SIZE + component
                if is_inverse:
                    transpose_block(spectrum, offset, line, line_offset)
                else:
                    transpose_block(line, line_offset, spectrum, offset)
            if is_inverse:
                for k in range(half_height // 2 + 1):
                    sources = unpacked + k * POINT_SIZE, unpacked + (half_height - k) * POINT_SIZE
                    targets = packed + offsets[k], packed + offsets[half_height - k]
                    _pack_frequencies(line, sources, targets, twiddles, k)
                transform_line(line, packed, plan[0], plan[1], is_inverse)
                for y in range(half_height):
                    _prefetch_rows(plane, 2 * y * width + x, width)
                    _copy_point(line, packed + y * POINT_SIZE, LANE_COUNT, plane, 2 * y * width + x, width)


@compile_kernel
def _transform_rows(
    spectra: Float32Array, width: int, row_plan: Plan, depth_plan: Plan,
    is_inverse: bool, block_start: int, block_stop: int,
) -> None:  # fmt: skip
    """Transform a range of blocks of 16 frequencies along X and, unless `depth_plan` is empty, along Z."""
    depth, plane_size = spectra.shape
    line, start = allocate_line(depth)
    for block_offset in range(
        block_start * width * POINT_SIZE, block_stop * width * POINT_SIZE, width * POINT_SIZE
    ):
        for z in range(depth):
            transform_line(spectra[z], block_offset, row_plan[0], row_plan[1], is_inverse)
        if len(depth_plan[0]):
            for offset in range(block_offset, block_offset + width * POINT_SIZE, POINT_SIZE):
                for z in range(depth):
                    _copy_point(
                        spectra, z * plane_size + offset, LANE_COUNT, line, start + z * POINT_SIZE, LANE_COUNT
                    )
                transform_line(line, start, depth_plan[0], depth_plan[1], is_inverse)
                for z in range(depth):
                    _copy_point(
                        line, start + z * POINT_SIZE, LANE_COUNT, spectra, z * plane_size + offset, LANE_COUNT
                    )


@trace_intrinsic
def _multiply_point(
    source: Pointer, target: Pointer, offset: Index, transfer: Pointer, transfer_offset: Index
) -> None:
    (a, b), (c, d) = load_complex(source, offset), load_complex(transfer, transfer_offset)
    store_complex(target, offset, (a * c - b * d, a * d + b * c))


@trace_intrinsic
def _solve_point(
    data: Pointer, prior: Pointer, offset: Index, transfer: Pointer, transfer_offset: Index,
    inverse_eigenvalues: Pointer, eigenvalue_offset: Index,
) -> None:  # fmt: skip
    (a, b), (c, d) = load_complex(data, offset), load_complex(transfer, transfer_offset)
    (real, imaginary), scale = load_complex(prior, offset), inverse_eigenvalues.load(eigenvalue_offset)
    store_complex(prior, offset, ((real + a * c + b * d) * scale, (imaginary + b * c - a * d) * scale))


@compile_kernel
def _multiply_spectra(spectra: Float32Array, transfer: Float32Array) -> None:
    """Multiply `spectra` by `transfer`, which has one plane for all or one for each."""
    for start in range(0, spectra.size, transfer.size):
        for offset in range(0, transfer.size, POINT_SIZE):
            _multiply_point(spectra, spectra, start + offset, transfer, offset)


@compile_kernel
def _solve_spectra(
    data: Float32Array, prior: Float32Array, transfer: Float32Array, inverse_eigenvalues: Float32Array
) -> None:
    """Replace `prior` with the spectrum of u, and `data` with that of Hu."""
    for start in range(0, data.size, transfer.size):
        for offset in range(0, transfer.size, POINT_SIZE):
            _solve_point(data, prior, start + offset, transfer, offset, inverse_eigenvalues, offset // 2)
            _multiply_point(prior, data, start + offset, transfer, offset)
