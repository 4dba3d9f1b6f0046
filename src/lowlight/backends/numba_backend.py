"""The default backend: NumPy arrays and Numba kernels on the CPU."""

from types import ModuleType

import numpy as np

from lowlight.backends import numba_patches
from lowlight.backends.base import Taps
from lowlight.backends.numba_layers import NumbaLayerOperations
from lowlight.backends.numba_network import NumbaNetworkRuntime
from lowlight.backends.numba_richardson_lucy import NumbaRichardsonLucyWorkspace
from lowlight.core.types import Float32Array
from lowlight.kernels import separable_filter, split_bregman
from lowlight.kernels.fft_convolution import FFTConvolution
from lowlight.kernels.periodic_fft import FFTNormalEquations


class NumbaBackend:
    """Implements `Backend`, which documents each method."""

    device = "cpu"
    array_namespace: ModuleType = np

    pad_symmetric = staticmethod(separable_filter.pad_symmetric)
    create_convolution = staticmethod(FFTConvolution)
    create_normal_equations = staticmethod(FFTNormalEquations)
    update_poisson_variables = staticmethod(split_bregman.update_poisson_variables)
    update_non_negative_variables = staticmethod(split_bregman.update_non_negative_variables)
    update_gradient_variables = staticmethod(split_bregman.update_gradient_variables)
    update_framelet_variables = staticmethod(split_bregman.update_framelet_variables)
    create_richardson_lucy_workspace = staticmethod(NumbaRichardsonLucyWorkspace)
    match_blocks = staticmethod(numba_patches.match_blocks)
    shrink_patches = staticmethod(numba_patches.shrink_patches)
    create_layer_operations = staticmethod(NumbaLayerOperations)
    load_network = staticmethod(NumbaNetworkRuntime)

    def from_numpy(self, array: Float32Array) -> Float32Array:
        return array

    def to_numpy(self, array: Float32Array) -> Float32Array:
        return array

    def apply_separable_filter(self, block: Float32Array, taps: Taps) -> Float32Array:
        radii = [len(axis_taps) // 2 for axis_taps in taps]
        padded = separable_filter.pad_symmetric(block, [(radius, radius) for radius in radii])
        separable_filter.correlate_in_place(padded, taps)
        return padded[tuple(slice(size) for size in block.shape)]
