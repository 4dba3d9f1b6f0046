"""Convolution with a PSF that varies with the position of the source."""

from collections.abc import Callable, Sequence

import numpy as np

from lowlight.backends import Backend, get_backend
from lowlight.core.types import BoolArray, Float32Array, Float64Array, Shape3D

type WeightFunction = Callable[[Sequence[Float64Array]], Float32Array]
"""Maps the Z, Y and X coordinates of a grid to weights that broadcast to (kernel_count − 1, Z, Y, X)."""


class VaryingConvolution:
    """The `LinearOperator` H u = K₀ * u + Σₙ Kₙ * (wₙ·u), with smooth weight maps wₙ.

    A source at x is blurred by K₀ + Σₙ wₙ(x)·Kₙ. The weights depend only on the position in the image, so
    tiles agree. If K₀ has unit sum and every other kernel has zero sum, flux is conserved.

    Parameters
    ----------
    kernels : ndarray in host memory, shape (kernel_count, depth, rows, columns)
    compute_weights : callable
        Returns the weights of ``kernels[1:]`` in host memory, for coordinates in pixels of the image.
    image_shape : tuple of int
        The (depth, rows, columns) of the operator's output.
    origin : tuple of int
        The position in the image of the output's first voxel.
    worker_count : int
        The maximum number of threads.
    backend : Backend, optional
        The CPU backend by default.
    """

    def __init__(
        self, kernels: Float32Array, compute_weights: WeightFunction, image_shape: tuple[int, ...],
        origin: Shape3D = (0, 0, 0), worker_count: int = 1, *, backend: Backend | None = None,
    ):  # fmt: skip
        backend = backend or get_backend()
        self._mean, *self._terms = (
            backend.create_convolution(kernel, image_shape, worker_count) for kernel in kernels
        )
        self.psf = kernels[0]
        self.input_shape, self.output_shape = self._mean.input_shape, self._mean.output_shape
        self.observed_window, self.margins = self._mean.observed_window, self._mean.margins
        self.worker_count = self._mean.worker_count
        coordinates = [
            np.arange(size, dtype=float) + start - window.start
            for size, start, window in zip(self.input_shape, origin, self.observed_window, strict=True)
        ]
        self._weights = [backend.from_numpy(weights) for weights in compute_weights(coordinates)]

    def apply_forward(self, volume: Float32Array) -> Float32Array:
        image = self._mean.apply_forward(volume)
        for term, weights in zip(self._terms, self._weights, strict=True):
            image += term.apply_forward(volume * weights)
        return image

    def apply_adjoint(self, image: Float32Array | BoolArray) -> Float32Array:
        volume = self._mean.apply_adjoint(image)
        for term, weights in zip(self._terms, self._weights, strict=True):
            volume += term.apply_adjoint(image) * weights
        return volume
