"""Convolution with a shift-invariant PSF, whose centre is index ``size // 2``."""

import numpy as np

from lowlight.backends import Backend, ConvolutionOperator, get_backend
from lowlight.core.types import Complex64Array, Float32Array, Float64Array, FloatArray, Shape3D


def create_convolution(
    psf: Float32Array,
    image_shape: tuple[int, ...],
    worker_count: int = 1,
    *,
    grid_shape: Shape3D | None = None,
    backend: Backend | None = None,
) -> ConvolutionOperator:
    """Create the operator that convolves a grid with `psf` and crops the result to the image.

    Parameters
    ----------
    psf : array of float32, shape (depth, rows, columns)
    image_shape : tuple of int
        The (depth, rows, columns) of the operator's output.
    worker_count : int
        The maximum number of threads.
    grid_shape : tuple of int, optional
        From `lowlight.backends.select_grid_shape`; by default the backend chooses it.
    backend : Backend, optional
        The CPU backend by default.

    Returns
    -------
    ConvolutionOperator
        Its grid includes every voxel that contributes to the image, so no boundary condition is assumed.
    """
    return (backend or get_backend()).create_convolution(psf, image_shape, worker_count, grid_shape)


def convolve_symmetric(
    image: Float32Array, psf: Float32Array, *, backend: Backend | None = None
) -> Float32Array:
    """Convolve `image` with `psf`, using symmetric padding.

    Parameters
    ----------
    image, psf : array of float32, shape (depth, rows, columns)
    backend : Backend, optional
        The CPU backend by default.

    Returns
    -------
    array of the shape of `image`
    """
    backend = backend or get_backend()
    operator = backend.create_convolution(psf, image.shape)
    return operator.apply_forward(backend.pad_symmetric(image, operator.margins))


def compute_transfer_function(psf: Float32Array, grid_shape: tuple[int, ...]) -> Complex64Array:
    """Compute the transfer function of `psf` on a periodic grid.

    Parameters
    ----------
    psf : ndarray of float32
    grid_shape : tuple of int
        At least the shape of `psf`.

    Returns
    -------
    ndarray of complex64
        In the layout of ``rfftn``.
    """
    from scipy import fft

    wrapped_psf = np.zeros(grid_shape, np.float32)
    wrapped_psf[np.ix_(*(np.arange(size) - size // 2 for size in psf.shape))] = psf
    return np.asarray(fft.rfftn(wrapped_psf))


def convolve_valid_float64(padded: FloatArray, kernel: Float64Array) -> Float64Array:
    """Convolve non-negative arrays in double precision, which preserves a faint sky beside a bright star.

    Parameters
    ----------
    padded, kernel : ndarray
        With the same number of dimensions.

    Returns
    -------
    ndarray, shape ``padded.shape - kernel.shape + 1``
        The values that depend on no pixel outside `padded`. Negative rounding errors are clipped to 0.
    """
    from scipy import fft

    shape = [fft.next_fast_len(size, real=True) for size in padded.shape]
    periodic = fft.irfftn(fft.rfftn(padded, shape) * fft.rfftn(kernel, shape), shape)
    valid_window = tuple(slice(size - 1, stop) for size, stop in zip(kernel.shape, padded.shape, strict=True))
    return np.asarray(np.maximum(periodic[valid_window], 0))
