"""A PSF that varies over the field of view or with depth."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from lowlight.backends import Backend, get_backend
from lowlight.core.metadata import Metadata
from lowlight.core.provenance import create_record
from lowlight.core.stack import Stack
from lowlight.core.types import Array, Float32Array, Float64Array, Shape3D
from lowlight.operators.varying_convolution import VaryingConvolution

_FIELD_OPERATION = "psf_field"
# The operator keeps the principal components of the kernels until every kernel has this relative L2 error.
# It is the error of a 0.7 % change of width, which is below the precision of a fit to stars.
_MAX_KERNEL_ERROR = 0.01
# Spline interpolation on a grid this many times finer makes the FWHM of a 2-pixel PSF accurate to 2 %.
_FWHM_UPSAMPLING = 4


@dataclass(frozen=True, eq=False, init=False)
class PSFField:
    """PSFs at the nodes of a grid, interpolated linearly between nodes and constant beyond the outer ones.

    Parameters
    ----------
    kernels : array
        Of shape (Y nodes, X nodes, rows, columns), or (Z nodes, Y nodes, X nodes, depth, rows, columns).
        Each is centred on index ``size // 2``, on the image's pixel grid, and its scale is irrelevant.
    positions : sequence of sequence of float
        For each axis, the increasing coordinates of the nodes, in pixels of the image. An axis along which
        the PSF is constant has one node.

    Examples
    --------
    >>> import lowlight as ll
    >>> kernels = [[ll.psf.gaussian(sigma, shape=21) for sigma in (1.5, 2.5)]]
    >>> field = ll.psf.PSFField(kernels, positions=[[0], [0, 511]])
    >>> print(field.compute_fwhm_map().round(1))
    [[3.5 5.9]]
    """

    kernels: Float32Array
    positions: tuple[Float64Array, ...]

    def __init__(self, kernels: ArrayLike, positions: Sequence[ArrayLike]):
        try:
            values = np.asarray(kernels, float)
            nodes = tuple(np.array(axis_positions, float, ndmin=1) for axis_positions in positions)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"kernels and positions must be rectangular arrays of numbers: {error}"
            ) from None
        ndim = len(nodes)
        node_counts = tuple(axis_nodes.size for axis_nodes in nodes)
        if ndim not in (2, 3) or values.ndim != 2 * ndim or values.shape[:ndim] != node_counts:
            raise ValueError(
                f"kernels has shape {values.shape}, but positions, with {node_counts} nodes per axis, "
                "requires one YX or ZYX kernel per node"
            )
        if not all(n.ndim == 1 and n.size and np.isfinite(n).all() and (np.diff(n) > 0).all() for n in nodes):
            raise ValueError(f"positions must be finite and increasing along each axis, not {positions}")
        sums = values.sum(axis=tuple(range(ndim, 2 * ndim)), keepdims=True)
        if not (np.isfinite(values).all() and (values >= 0).all() and (sums > 0).all()):
            raise ValueError("kernels must be finite and non-negative, and each must have a positive sum")
        # Kernels that are already normalised keep their exact values, so a stored field repeats its result.
        sums[np.abs(sums - 1) < 1e-6] = 1
        vars(self).update(kernels=np.ascontiguousarray(values / sums, np.float32), positions=nodes)

    def __repr__(self) -> str:
        return f"PSFField(node_counts={self.kernels.shape[: self.ndim]}, kernel_shape={self.kernel_shape})"

    def __dask_tokenize__(self) -> object:
        checksum = hashlib.sha256(self.kernels.data).hexdigest()
        return self.kernels.shape, checksum, [nodes.tolist() for nodes in self.positions]

    @property
    def ndim(self) -> int:
        """The number of dimensions of a kernel: 2 or 3."""
        return len(self.positions)

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return self.kernels.shape[self.ndim :]

    @property
    def mean_kernel(self) -> Float32Array:
        """The mean of the nodes' kernels, of shape (depth, rows, columns)."""
        return np.asarray(self._basis[0][0])

    @property
    def term_count(self) -> int:
        """The number of convolutions that the operator computes."""
        return len(self._basis[0])

    def get_kernel(self, position: Sequence[float]) -> Float32Array:
        """Return the PSF, with unit sum, of a source at `position`: (y, x) or (z, y, x) in pixels."""
        coordinates = np.asarray(position, float)
        if coordinates.shape != (self.ndim,) or not np.isfinite(coordinates).all():
            raise ValueError(f"position must be {self.ndim} finite coordinates in pixels, not {position!r}")
        kernel: Array = self.kernels
        for nodes, coordinate in zip(self.positions, coordinates, strict=True):
            kernel = np.tensordot(compute_node_weights(nodes, np.array([coordinate]))[:, 0], kernel, 1)
        return kernel.astype(np.float32)

    def compute_fwhm_map(self, axis: str = "YX") -> Float32Array:
        """Return the FWHM in pixels at each node of `positions`.

        `axis` is "Z", "Y" or "X", or several of them for their geometric mean.
        """
        axes = "ZYX"[-self.ndim :]
        if not isinstance(axis, str) or not axis or set(axis) - set(axes):
            raise ValueError(f"axis must be one or more of the letters {axes}, not {axis!r}")
        widths = np.array([measure_kernel_fwhm(k) for k in self.kernels.reshape(-1, *self.kernel_shape)])
        mean_widths = np.exp(np.log(widths[:, [axes.index(letter) for letter in axis]]).mean(axis=1))
        return np.asarray(mean_widths.reshape(self.kernels.shape[: self.ndim]), np.float32)

    def to_stack(self) -> Stack:
        """Return a Stack with one kernel per node along its first axis, which `lowlight.write` can store."""
        record = create_record(_FIELD_OPERATION, {"positions": [nodes.tolist() for nodes in self.positions]})
        data = self.kernels.reshape(-1, *self.kernel_shape)
        return Stack(data, "T" + "ZYX"[-self.ndim :], metadata=Metadata(lowlight=record))

    @classmethod
    def from_stack(cls, stack: Stack) -> Self:
        """Return the field that `to_stack` stored."""
        if not is_field_stack(stack):
            raise ValueError("stack is not a stored PSFField: its record has no node positions")
        positions, data = stack.metadata["lowlight"]["settings"]["positions"], np.asarray(stack.data)
        node_counts = [len(nodes) for nodes in positions]
        if data.size % (math.prod(node_counts) * math.prod(data.shape[-2:])):
            raise ValueError(f"stack has shape {data.shape}, which does not hold {node_counts} kernels")
        depth = (-1,) * (len(positions) - 2)
        return cls(data.reshape(*node_counts, *depth, *data.shape[-2:]), positions)

    def create_operator(
        self, image_shape: tuple[int, ...], origin: Shape3D = (0, 0, 0), worker_count: int = 1, *,
        backend: Backend | None = None,
    ) -> VaryingConvolution:  # fmt: skip
        """Create the blur of a (depth, rows, columns) tile whose first voxel is at `origin` in the image."""
        return VaryingConvolution(
            self._basis[0], self._compute_weights, image_shape, origin, worker_count, backend=backend
        )

    def apply_blur(self, block: Float32Array, origin: Shape3D = (0, 0, 0)) -> Float32Array:
        """Blur a (depth, rows, columns) `block` at `origin` in the image, with symmetric padding."""
        operator = self.create_operator(block.shape, origin)
        return operator.apply_forward(get_backend().pad_symmetric(block, operator.margins))

    @cached_property
    def _basis(self) -> tuple[Float32Array, Float64Array]:
        """The mean kernel followed by the principal components, and each component's weight at each node."""
        kernels = self.kernels.reshape(-1, math.prod(self.kernel_shape)).astype(float)
        mean = kernels.mean(axis=0)
        left, singular_values, components = np.linalg.svd(kernels - mean, full_matrices=False)
        weights = left * singular_values
        # Column n holds each kernel's relative error if only the first n components are kept.
        errors = np.sqrt(np.cumsum(weights[:, ::-1] ** 2, 1)[:, ::-1] / (kernels**2).sum(1, keepdims=True))
        count = np.count_nonzero(errors.max(axis=0) > _MAX_KERNEL_ERROR)
        basis = np.vstack([mean, components[:count]]).reshape(count + 1, -1, *self.kernel_shape[-2:])
        node_counts = (1, *self.kernels.shape[: self.ndim])[-3:]
        return basis.astype(np.float32), weights[:, :count].T.reshape(count, *node_counts)

    def _compute_weights(self, coordinates: Sequence[Float64Array]) -> Float32Array:
        weights = self._basis[1].astype(np.float32)
        for nodes, axis_coordinates in zip((np.zeros(1), *self.positions)[-3:], coordinates, strict=True):
            matrix = compute_node_weights(nodes, axis_coordinates if len(nodes) > 1 else nodes)
            weights = np.tensordot(weights, matrix, (1, 0))
        return np.ascontiguousarray(weights)


def is_field_stack(value: object) -> bool:
    """Return whether `value` is a Stack from `PSFField.to_stack`, or one read from its file."""
    record = value.metadata.get("lowlight") if isinstance(value, Stack) else None
    return record is not None and record.get("operation") == _FIELD_OPERATION


def compute_node_weights(nodes: Float64Array, coordinates: Float64Array) -> Float32Array:
    """Return the linear interpolation weights, of shape (nodes, coordinates). Each column sums to 1."""
    return np.array([np.interp(coordinates, nodes, unit) for unit in np.eye(len(nodes))], np.float32)


def measure_kernel_fwhm(kernel: Array) -> Float64Array:
    """Return the FWHM in pixels along each axis of a YX or ZYX `kernel`, through its maximum."""
    from scipy import ndimage

    peak_index = np.unravel_index(kernel.argmax(), kernel.shape)
    widths = []
    for axis in range(kernel.ndim):
        window = tuple(slice(None) if n == axis else int(index) for n, index in enumerate(peak_index))
        line = np.pad(kernel[window].astype(float), 2)
        coordinates = np.arange(0, len(line) - 1, 1 / _FWHM_UPSAMPLING)
        fine = ndimage.map_coordinates(line, [coordinates], order=3)
        above = np.flatnonzero(fine >= fine.max() / 2)
        first, last = above[0], above[-1]
        before = (fine[first] - fine.max() / 2) / (fine[first] - fine[first - 1])
        after = (fine[last] - fine.max() / 2) / (fine[last] - fine[last + 1])
        widths.append((last - first + before + after) / _FWHM_UPSAMPLING)
    return np.array(widths)
