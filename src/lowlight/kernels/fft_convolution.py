"""Convolution with a PSF, from a grid that is larger than the image.

Planes are convolved by FFT. Along Z the sum is computed directly, per frequency: a stack has few planes, so
this costs less than a third FFT and requires no transform of unobserved planes.
"""

import math
from collections.abc import Callable

import numpy as np

from lowlight.core.parallel import map_in_threads
from lowlight.core.types import BoolArray, Float32Array, Shape3D
from lowlight.kernels.convolution_grid import ConvolutionGrid, select_grid_shape
from lowlight.kernels.fft import MIN_THREADED_SIZE, POINT_SIZE, PlaneFFT, load_complex
from lowlight.kernels.jit import compile_kernel
from lowlight.kernels.simd import (
    Index,
    Intrinsic,
    Pointer,
    Vector,
    allocate_aligned,
    make_vector_repeater,
    store_vectors,
    trace_intrinsic,
)

# Planes are processed in batches of about this many voxels, which need few calls and still fit in the cache.
_BATCH_VOXEL_COUNT = 120_000
# The number of spectrum points that the sum along Z holds in registers.
_RUN_POINT_COUNT = 4
_RUN_SIZE = _RUN_POINT_COUNT * POINT_SIZE


class FFTConvolution(ConvolutionGrid):
    """The operator H from a grid that holds every voxel within the PSF's support of an image, to that image.

    It implements `lowlight.backends.ConvolutionOperator`. It is not modified after construction: the data
    being transformed are in a `SpectrumBuffer`.
    """

    def __init__(
        self, psf: Float32Array, image_shape: tuple[int, ...], worker_count: int = 1,
        grid_shape: Shape3D | None = None,
    ):  # fmt: skip
        min_shape = select_grid_shape(psf.shape, image_shape, transforms_depth=False)
        if grid_shape and (grid_shape[0] < min_shape[0] or grid_shape[1:] != min_shape[1:]):
            raise ValueError(f"grid_shape must be {min_shape} or deeper on the CPU, but is {grid_shape}")
        super().__init__(psf.shape, image_shape, grid_shape or min_shape)
        self.psf, self.fft = psf, PlaneFFT(*self.input_shape[1:])
        self.worker_count = worker_count if math.prod(self.input_shape) > MIN_THREADED_SIZE else 1
        self.otf = _allocate_spectra(len(psf), self.fft)
        plane = allocate_aligned(1, *self.fft.shape)
        rows, columns = (np.arange(size) - size // 2 for size in psf.shape[1:])
        scale = np.where(rows < 0, -1, 1)[:, None] / self.fft.round_trip_gain  # negacyclic along Y
        for n, taps in enumerate(psf[::-1]):
            plane[0][np.ix_(rows, columns)] = taps * scale
            self.fft.transform_forward(plane, self.otf[n : n + 1], self.worker_count)

    def apply_forward(self, volume: Float32Array) -> Float32Array:
        image = np.empty(self.output_shape, np.float32)
        _, rows, columns = self.observed_window

        def copy_planes(z: int, planes: Float32Array) -> None:
            image[z : z + len(planes)] = planes[:, rows, columns]

        SpectrumBuffer(self, volume).apply_forward(copy_planes, write_back=False)
        return image

    def apply_adjoint(self, image: Float32Array | BoolArray) -> Float32Array:
        volume = np.empty(self.input_shape, np.float32)

        def copy_planes(z: int, planes: Float32Array) -> None:
            volume[z : z + len(planes)] = planes

        SpectrumBuffer(self, image).apply_adjoint(copy_planes, write_back=False)
        return volume


class SpectrumBuffer:
    """One volume, stored as the spectra of its planes, to which a convolution is applied in place.

    `apply_forward` and `apply_adjoint` call ``process_planes(first_plane_index, planes)`` on each batch of
    result planes while it is in the CPU cache. The planes have the grid's height and width. With
    `write_back`, they are transformed again, as `process_planes` modified them, and become the stored volume.

    Parameters
    ----------
    convolution : FFTConvolution
        The operator H.
    volume : ndarray
        The initial contents, of the operator's input shape or output shape.
    """

    def __init__(self, convolution: FFTConvolution, volume: Float32Array | BoolArray):
        self._convolution = convolution
        depth, height, width = convolution.input_shape
        self._batch_size = min(max(_BATCH_VOXEL_COUNT // (height * width), 1), depth)
        thread_count = min(convolution.worker_count, depth)
        self._planes = allocate_aligned(thread_count, self._batch_size, height, width, zero_fill=False)
        self._spectra = _allocate_spectra(depth, convolution.fft)
        _, rows, columns = convolution.observed_window

        def load_planes(z: int, planes: Float32Array) -> None:
            if volume.shape == convolution.input_shape:
                planes[...] = volume[z : z + len(planes)]
            else:
                planes.fill(0)
                planes[:, rows, columns] = volume[z : z + len(planes)]

        self._map_batches(len(volume), load_planes, read_spectra=False, write_back=True)

    def apply_forward[R](
        self, process_planes: Callable[[int, Float32Array], R], write_back: bool = True
    ) -> list[R]:
        """Apply H, and process the image's planes. Only their values in the observed window are valid."""
        self._apply_otf(is_adjoint=False)
        depth = self._convolution.output_shape[0]
        return self._map_batches(depth, process_planes, read_spectra=True, write_back=write_back)

    def apply_adjoint[R](
        self, process_planes: Callable[[int, Float32Array], R], write_back: bool = True
    ) -> list[R]:
        """Apply Hᵀ to an image that is 0 outside the observed window, and process the grid's planes."""
        self._apply_otf(is_adjoint=True)
        return self._map_batches(len(self._spectra), process_planes, read_spectra=True, write_back=write_back)

    def _map_batches[R](
        self,
        depth: int,
        process_planes: Callable[[int, Float32Array], R],
        read_spectra: bool,
        write_back: bool,
    ) -> list[R]:
        starts = range(0, depth, self._batch_size)
        thread_count = min(self._convolution.worker_count, len(starts))
        fft, fft_worker_count = self._convolution.fft, self._convolution.worker_count // thread_count

        def process_partition(n: int) -> list[R]:
            results = []
            for z in starts[n * len(starts) // thread_count : (n + 1) * len(starts) // thread_count]:
                spectra = self._spectra[z : min(z + self._batch_size, depth)]
                planes = self._planes[n, : len(spectra)]
                if read_spectra:
                    fft.transform_inverse(spectra, planes, fft_worker_count)
                results.append(process_planes(z, planes))
                if write_back:
                    fft.transform_forward(planes, spectra, fft_worker_count)
            return results

        partitions = map_in_threads(process_partition, range(thread_count), thread_count)
        return [result for results in partitions for result in results]

    def _apply_otf(self, is_adjoint: bool) -> None:
        otf, run_count = self._convolution.otf, self._convolution.fft.spectrum_size // _RUN_SIZE
        thread_count = self._convolution.worker_count if len(otf) > 1 else 1
        depth = self._convolution.output_shape[0]

        def convolve_partition(n: int) -> None:
            run_start, run_stop = n * run_count // thread_count, (n + 1) * run_count // thread_count
            _convolve_along_z(self._spectra, otf, depth, is_adjoint, run_start, run_stop)

        map_in_threads(convolve_partition, range(thread_count), thread_count)


def _allocate_spectra(plane_count: int, fft: PlaneFFT) -> Float32Array:
    # One run of padding per plane keeps the same frequency of all planes from mapping to one cache set.
    return allocate_aligned(plane_count, fft.spectrum_size + _RUN_SIZE, zero_fill=False)


def _make_accumulator(conjugate: bool) -> Intrinsic:
    def add_product(
        sums: tuple[Vector, ...], spectra: Pointer, offset: Index, otf: Pointer, otf_offset: Index
    ) -> tuple[Vector, ...]:
        result = []
        for n in range(_RUN_POINT_COUNT):
            a, b = load_complex(spectra, offset + n * POINT_SIZE)
            c, d = load_complex(otf, otf_offset + n * POINT_SIZE)
            real, imaginary = sums[2 * n] + a * c, sums[2 * n + 1] + b * c
            result += [real + b * d, imaginary - a * d] if conjugate else [real - b * d, imaginary + a * d]
        return tuple(result)

    return trace_intrinsic(add_product, vector_count=2 * _RUN_POINT_COUNT)


_initialise_sums = make_vector_repeater(2 * _RUN_POINT_COUNT)
_add_product, _add_conjugate_product = _make_accumulator(False), _make_accumulator(True)


@compile_kernel
def _convolve_along_z(
    spectra: Float32Array, otf: Float32Array, depth: int, is_adjoint: bool, run_start: int, run_stop: int
) -> None:
    """Convolve in place, to or from `depth` planes; each is written after the last sum that reads it."""
    tap_count, stride = otf.shape
    for offset in range(run_start * _RUN_SIZE, run_stop * _RUN_SIZE, _RUN_SIZE):
        if is_adjoint:
            for z in range(len(spectra) - 1, -1, -1):
                sums = _initialise_sums(0.0)
                for tap in range(max(z - depth + 1, 0), min(z + 1, tap_count)):
                    source_offset = (z - tap) * stride + offset
                    sums = _add_conjugate_product(sums, spectra, source_offset, otf, tap * stride + offset)
                store_vectors(spectra, z * stride + offset, sums)
        else:
            for z in range(depth):
                sums = _initialise_sums(0.0)
                for tap in range(tap_count):
                    sums = _add_product(
                        sums, spectra, (z + tap) * stride + offset, otf, tap * stride + offset
                    )
                store_vectors(spectra, z * stride + offset, sums)
