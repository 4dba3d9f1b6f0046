"""The protocols between methods and backends.

Every primitive takes and returns whole arrays. Unless stated otherwise these are float32, have the shape
(depth, rows, columns), and belong to the backend's `array_namespace`. A `worker_count` is a maximum number of
CPU threads, and does not change the result.
"""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lowlight.backends.layer_operations import LayerOperations
from lowlight.backends.patch_grid import PatchGrid
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.types import BoolArray, Float32Array, FloatArray, Shape3D, Slices3D

type Taps = Sequence[FloatArray | Sequence[float]]
"""One 1-D filter per axis, in host memory."""


class LinearOperator(Protocol):
    """A linear map H from a grid of unknowns to the observed image. Applying it does not change its state."""

    @property
    def input_shape(self) -> Shape3D:
        """The shape of the grid, which includes every voxel that contributes to the image."""

    @property
    def output_shape(self) -> Shape3D:
        """The shape of the image."""

    @property
    def observed_window(self) -> Slices3D:
        """The region of the grid that coincides with the image."""

    @property
    def margins(self) -> Sequence[tuple[int, int]]:
        """For each axis, the number of grid voxels before and after `observed_window`."""

    @property
    def worker_count(self) -> int:
        """The number of threads that is efficient for arrays of `input_shape`."""

    def apply_forward(self, volume: Float32Array) -> Float32Array:
        """Return H `volume` as a new array of `output_shape`, for a `volume` of `input_shape`."""

    def apply_adjoint(self, image: Float32Array | BoolArray) -> Float32Array:
        """Return Hᵀ `image` as a new array of `input_shape`, for an `image` of `output_shape`."""


class ConvolutionOperator(LinearOperator, Protocol):
    """A shift-invariant operator: the periodic convolution of the grid, cropped to `observed_window`."""

    @property
    def psf(self) -> Float32Array:
        """The convolution kernel, centred on index ``size // 2``."""


class RichardsonLucyWorkspace(Protocol):
    """The state of an accelerated Richardson-Lucy iteration: the estimate u and the extrapolated estimate y.

    One update computes, with M the mask of observed pixels and λ the total variation weight::

        r = max(excess + pedestal, 0) / (max(Hy, 0) + pedestal)
        u' = y·(1 + Hᵀ[M·(r − 1)] / HᵀM) / (1 − λ·div(∇y/|∇y|))
        d = momentum·(u' − u) + overshoot·(u' − y)
        y' = u' + d if d > 0, else u'² / (u' − d)

    A decrease is extrapolated by division so that no voxel reaches 0, which is a fixed point of the update.
    """

    @property
    def image(self) -> Float32Array:
        """The estimate u, in photoelectrons. The next update may modify this array."""

    def run_update(
        self, momentum: float, overshoot: float, compute_norms: bool = True
    ) -> tuple[float, float]:
        """Run one update, and return ‖u' − u‖² and ‖u'‖².

        Without `compute_norms` they may be NaN, and the host does not wait for the device.
        """


class NormalEquations(Protocol):
    """The system (HᵀH + G)·u = Hᵀa + b, where H and G are convolutions of a periodic grid."""

    def apply_blur(self, image: Float32Array) -> Float32Array:
        """Return H`image` on the whole grid, as a new array."""

    def solve(self, data_side: Float32Array, prior_side: Float32Array) -> tuple[Float32Array, Float32Array]:
        """Return u and Hu, for the contiguous arrays a and b, whose memory the results may reuse."""


class NetworkOperations[Array, FeatureMap](Protocol):
    """The operations from which a convolutional network is composed, bound to one set of named layers.

    `FeatureMap` is the implementation's own layout for activations. With PyTorch, each `Array` has an
    additional leading batch axis.
    """

    def pack_inputs(
        self, maps: Array, coarse_map: Array, conditions: Array, size_multiple: int
    ) -> FeatureMap:
        """Combine the inputs into one feature map of half the resolution.

        Parameters
        ----------
        maps : array, shape (map_count, rows, columns)
            Each 2 × 2 block of each map becomes four channels (pixel unshuffle).
        coarse_map : array, shape (ceil(rows / 2), ceil(columns / 2))
            The next channel.
        conditions : array, shape (condition_count,)
            The values of the remaining, constant channels.
        size_multiple : int
            The network's total stride. The maps are edge-padded to a multiple of it.
        """

    def apply_layer(
        self, name: str, inputs: FeatureMap, *, use_relu: bool = True, buffer: FeatureMap | None = None
    ) -> FeatureMap:
        """Apply the layer `name`: 3 × 3 with zero padding, or 2 × 2 with a stride of 2.

        `buffer` is a feature map that is no longer needed and whose memory may be reused. It has the output's
        resolution and at least its number of channels.
        """

    def add_upsampled(self, coarse: FeatureMap, fine: FeatureMap) -> FeatureMap:
        """Return `fine` plus `coarse` upsampled by 2 (nearest neighbour). `fine` may be overwritten."""

    def apply_gates(self, gates: FeatureMap, maps: Array, gated_count: int) -> Array:
        """Return ``sum(g[n] * maps[n] for n in range(gated_count)) + g[gated_count]``, shape (rows, columns).

        g is `gates` with every four channels rearranged into 2 × 2 blocks (pixel shuffle).
        """


class NetworkRuntime(Protocol):
    """Layer parameters that are loaded on a device for inference. Threads may share one runtime."""

    def run_network(
        self, network: NetworkDefinition, maps: Float32Array, coarse_map: Float32Array,
        conditions: Sequence[float], worker_count: int = 1,
        report_progress: ProgressCallback = ignore_progress,
    ) -> Float32Array:  # fmt: skip
        """Evaluate `network` on planes with common `conditions`; see `NetworkOperations.pack_inputs`.

        `maps`, `coarse_map` and the result have a leading axis of planes.
        """


class NetworkDefinition(Protocol):
    """A function that composes `NetworkOperations` into a network, for any array type."""

    def __call__[Array, FeatureMap](
        self,
        operations: NetworkOperations[Array, FeatureMap],
        maps: Array,
        coarse_map: Array,
        conditions: Array,
    ) -> Array: ...


class Backend(Protocol):
    """An array namespace, and the primitives that need an implementation tuned for the device."""

    def __hash__(self) -> int:
        """Backends are cache keys, for example of loaded networks."""

    @property
    def device(self) -> str:
        """The name under which `get_backend` returns this backend."""

    @property
    def array_namespace(self) -> ModuleType:
        """The module of array functions for this backend's arrays, following the Python array API."""

    def from_numpy(self, array: Float32Array) -> Float32Array:
        """Transfer `array` to the device. The result may share memory with `array`."""

    def to_numpy(self, array: Float32Array) -> Float32Array:
        """Transfer `array` to host memory. The result may share memory with `array`."""

    def pad_symmetric(self, block: Float32Array, margins: Sequence[tuple[int, int]]) -> Float32Array:
        """Return a contiguous copy of `block`, reflected into (before, after) `margins` along each axis."""

    def apply_separable_filter(self, block: Float32Array, taps: Taps) -> Float32Array:
        """Correlate each axis of `block` with its centred, odd-length `taps`, using symmetric padding."""

    def create_convolution(
        self, psf: Float32Array, image_shape: tuple[int, ...], worker_count: int = 1,
        grid_shape: Shape3D | None = None,
    ) -> ConvolutionOperator:  # fmt: skip
        """Create the FFT convolution with `psf`, in host memory, whose output has `image_shape`.

        By default the backend chooses a grid that its FFT supports, of at least
        ``image_shape + psf.shape - 1``. Every backend accepts a `grid_shape` from `select_grid_shape`.
        """

    def create_normal_equations(
        self, psf: Float32Array, gram_kernel: Float32Array, grid_shape: Shape3D, worker_count: int = 1
    ) -> NormalEquations:
        """Create the system whose H and G have the centred kernels `psf` and `gram_kernel`, in host memory.

        `grid_shape` is from `select_grid_shape`, with `transforms_depth` if either kernel has several planes.
        """

    def update_poisson_variables(
        self, blurred: Float32Array, bregman: Float32Array, window: Slices3D, excess: Float32Array,
        pedestal: Float32Array, inverse_penalty: float,
    ) -> None:  # fmt: skip
        """Update the split Bregman variables of the likelihood, and replace Hu in `blurred` by d − b.

        With p = `pedestal` and g = max(`excess` + p, 0), in `window` wherever `excess` is not NaN::

            t = Hu + b + p − 1/ρ,    d = (t + √(t² + 4g/ρ))/2 − p,    b += Hu − d

        Elsewhere d = Hu and b = 0. `bregman` holds b, and has the shape of `excess`.
        """

    def update_non_negative_variables(
        self, image: Float32Array, bregman: Float32Array, right_hand_side: Float32Array
    ) -> None:
        """Set d = max(u + b, 0), b += u − d and `right_hand_side` += d − b, for u = `image`."""

    def update_gradient_variables(
        self, image: Float32Array, bregman: Float32Array, threshold: float, right_hand_side: Float32Array
    ) -> None:
        """Set d = ∇u + b with its norm shrunk by `threshold`, b += ∇u − d, `right_hand_side` += ∇ᵀ(d − b).

        ∇ takes periodic forward differences of u = `image`. `bregman` holds b in the backend's own order. It
        starts as zeros of shape (2, *image.shape) for independent planes, or (3, *image.shape).
        """

    def update_framelet_variables(
        self, image: Float32Array, bregman: Float32Array, threshold: float, right_hand_side: Float32Array
    ) -> None:
        """Set d = soft(Wu + b, `threshold`), b += Wu − d and `right_hand_side` += Wᵀ(d − b), for u = `image`.

        W applies [1, 2, 1]/4, [−√2, 0, √2]/4 and [−1, 2, −1]/4 periodically along each axis, so WᵀW = I. Its
        low-pass band is not shrunk. `bregman` is as in `update_gradient_variables`, with 9 or 27 bands.
        """

    def create_richardson_lucy_workspace(
        self, operator: LinearOperator, image: Float32Array, *, excess: Float32Array, pedestal: Float32Array,
        inverse_coverage: Float32Array, tv_weight: float = 0.0, tv_couples_planes: bool = False,
    ) -> RichardsonLucyWorkspace:  # fmt: skip
        """Create the state of a Richardson-Lucy iteration.

        Parameters
        ----------
        operator : LinearOperator
            H. The update may be fused with an operator from `create_convolution`; any other operator is
            used through `apply_forward` and `apply_adjoint`.
        image : array of `operator.input_shape`
            The positive initial estimate, in photoelectrons. The workspace may update it in place.
        excess : array of `operator.output_shape`
            The counts minus the background, in photoelectrons; NaN where a pixel is not observed.
        pedestal : array of `operator.output_shape`, or of one plane of it
            The positive offset that is added to the data and to the prediction, in photoelectrons.
        inverse_coverage : array of `operator.input_shape`
            1 / HᵀM; 0 for voxels that the data must not update.
        tv_weight : float
            λ; 0 disables total variation.
        tv_couples_planes : bool
            Whether total variation includes the gradient along Z.
        """

    def match_blocks(self, guide: Float32Array, grid: PatchGrid, worker_count: int = 1) -> NDArray[np.int32]:
        """Find the sixteen patches most similar to each patch of `grid`, within `grid.search_window`.

        Parameters
        ----------
        guide : array of `grid.padded_shape`
            The image on which patches are compared, by their sum of squared differences.
        grid : PatchGrid
        worker_count : int

        Returns
        -------
        array of int32, shape (len(grid.planes), len(grid.rows), len(grid.columns), 16)
            Flat indices into `guide` of the patches' corners, by increasing distance. The reference is first.
        """

    def shrink_patches(
        self, noisy: Float32Array, grid: PatchGrid, *, covariance: Float32Array,
        pilot: Float32Array | None = None, variance: Float32Array | None = None,
        groups: NDArray[np.int32] | None = None, kaiser_beta: float = 0.0, worker_count: int = 1,
    ) -> Float32Array:  # fmt: skip
        """Shrink the DCT coefficients of patches, and average the patches by inverse residual variance.

        Parameters
        ----------
        noisy : array of `grid.padded_shape`
        grid : PatchGrid
        covariance : ndarray in host memory, shape (displacement_count, patch_size)
            For unit `variance`, the covariance of each DCT coefficient between two patches. Row 0 holds the
            variances, which are the squared thresholds. With `groups`, there is one row per displacement
            (Z, Y, X) from 0 to `grid.patch_shape` inclusive.
        pilot : array of `grid.padded_shape`, optional
            The estimate from which Wiener gains are computed. Without it, coefficients are hard-thresholded.
            The DC coefficient is never shrunk.
        variance : array of `grid.padded_shape`, optional
            The noise variance of each pixel; 1 by default. It may be overwritten.
        groups : array, optional
            The result of `match_blocks`. Each group is also Haar-transformed across its patches.
        kaiser_beta : float
            The shape parameter of the Kaiser window that weights the pixels of each patch.
        worker_count : int

        Returns
        -------
        array of `grid.image_shape`
        """

    def create_layer_operations(self, worker_count: int = 1) -> LayerOperations[Any, Any]:
        """Return the primitives of the deconvolution's networks."""

    def load_network(self, layers: Mapping[str, tuple[FloatArray, FloatArray]]) -> NetworkRuntime:
        """Load named (weights, bias) pairs from host memory; weights are (row, column, input, output)."""
