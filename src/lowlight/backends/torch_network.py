"""Networks in PyTorch, for inference and training. Arrays have a leading batch axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lowlight.backends.base import NetworkDefinition
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.types import FloatArray

# Planes are evaluated in batches of about this many pixels, which fill a GPU and take about 0.6 GB.
_BATCH_PIXEL_COUNT = 2**22


def _pad_edges(maps: Tensor, multiple: int) -> Tensor:
    row_padding, column_padding = (-size % multiple for size in maps.shape[-2:])
    if not (row_padding or column_padding):
        return maps
    return functional.pad(maps, (0, column_padding, 0, row_padding), "replicate")


@dataclass(frozen=True)
class TorchNetworkOperations:
    """Implements `NetworkOperations`, for weights of shape (output, input, row, column)."""

    layers: Mapping[str, tuple[Tensor, Tensor]]

    def pack_inputs(self, maps: Tensor, coarse_map: Tensor, conditions: Tensor, size_multiple: int) -> Tensor:
        maps = functional.pixel_unshuffle(_pad_edges(maps, size_multiple), 2)
        condition_maps = conditions[:, :, None, None].expand(len(maps), -1, *maps.shape[2:])
        packed = torch.cat([maps, _pad_edges(coarse_map[:, None], size_multiple // 2), condition_maps], 1)
        return packed.contiguous(memory_format=torch.channels_last)

    def apply_layer(
        self, name: str, inputs: Tensor, *, use_relu: bool = True, buffer: Tensor | None = None
    ) -> Tensor:
        weight, bias = self.layers[name]
        stride, padding = (2, 0) if weight.shape[-1] == 2 else (1, 1)
        outputs = functional.conv2d(inputs, weight, bias, stride=stride, padding=padding)
        return outputs.relu_() if use_relu else outputs

    def add_upsampled(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return fine + functional.interpolate(coarse, scale_factor=2)

    def apply_gates(self, gates: Tensor, maps: Tensor, gated_count: int) -> Tensor:
        gates = functional.pixel_shuffle(gates.float(), 2)[..., : maps.shape[2], : maps.shape[3]]
        return (gates[:, :gated_count] * maps[:, :gated_count]).sum(1) + gates[:, gated_count]


class TorchNetworkRuntime:
    """Implements `NetworkRuntime`."""

    def __init__(self, layers: Mapping[str, tuple[FloatArray, FloatArray]], device: torch.device):
        def load_layer(weights: FloatArray, bias: FloatArray) -> tuple[Tensor, Tensor]:
            weight = torch.tensor(weights, dtype=torch.float32, device=device).permute(3, 2, 0, 1)
            return weight.contiguous(memory_format=torch.channels_last), weight.new_tensor(bias)

        self._operations = TorchNetworkOperations(
            {name: load_layer(*layer) for name, layer in layers.items()}
        )

    def run_network(
        self, network: NetworkDefinition, maps: Tensor, coarse_map: Tensor, conditions: Sequence[float],
        worker_count: int = 1, report_progress: ProgressCallback = ignore_progress,
    ) -> Tensor:  # fmt: skip
        result, condition_tensor = maps.new_empty(len(maps), *maps.shape[2:]), maps.new_tensor([conditions])
        batch_size = max(_BATCH_PIXEL_COUNT // math.prod(maps.shape[2:]), 1)
        for start in range(0, len(maps), batch_size):
            report_progress(start / len(maps))
            batch = slice(start, start + batch_size)
            result[batch] = network(self._operations, maps[batch], coarse_map[batch], condition_tensor)
        return result
