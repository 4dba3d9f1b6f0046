"""`LayerOperations` on PyTorch tensors, for inference on a GPU and for training.

Maps may have leading batch dimensions, and a bias then has the same ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lowlight.core.types import Float32Array


@dataclass(frozen=True)
class TorchLayerOperations:
    """Implements `LayerOperations`. A feature map has the shape (..., planes, rows, columns, channels)."""

    device: torch.device
    dtype: torch.dtype = torch.float32

    # A GPU is fastest on a whole tile.
    slab_size = math.inf

    def load_weights(self, weights: Float32Array | Tensor) -> Tensor:
        return torch.as_tensor(weights, device=self.device).to(self.dtype, memory_format=torch.channels_last)

    def pack_maps(self, maps: Sequence[Tensor], size_multiple: int) -> Tensor:
        *leading_shape, rows, columns = maps[0].shape
        shape = (*leading_shape, len(maps), rows + -rows % size_multiple, columns + -columns % size_multiple)
        padded = torch.zeros(shape, dtype=self.dtype, device=self.device)
        for index, values in enumerate(maps):
            padded[..., index, :rows, :columns] = values
        blocks = torch.unflatten(torch.unflatten(padded, -1, (-1, 2)), -3, (-1, 2))
        return blocks.movedim((-4, -2), (-5, -4)).flatten(-3).contiguous()

    def unpack_maps(self, features: Tensor, shape: Sequence[int]) -> Sequence[Tensor]:
        blocks = torch.unflatten(features, -1, (-1, 2, 2)).movedim(-2, -4).movedim(-2, 0)
        maps = blocks.to(torch.float32, memory_format=torch.contiguous_format).flatten(-2).flatten(-3, -2)
        return maps[..., : shape[-2], : shape[-1]].unbind()

    def convolve(self, features: Tensor, weights: Tensor, bias: Tensor, use_relu: bool) -> Tensor:
        is_strided, is_batched = weights.shape[-1] == 2, bias.ndim > 1
        bias = bias.to(self.dtype)
        outputs = functional.conv2d(
            features.flatten(0, -4).permute(0, 3, 1, 2), weights, None if is_batched else bias,
            stride=1 + is_strided, padding=int(not is_strided),
        )  # fmt: skip
        outputs = outputs.permute(0, 2, 3, 1).reshape(*features.shape[:-3], *outputs.shape[2:], -1)
        if is_batched:
            outputs = outputs + bias[..., None, None, None, :]
        return outputs.relu_() if use_relu else outputs

    def mix_planes(
        self, before: Tensor | None, features: Tensor, after: Tensor | None, taps: Tensor
    ) -> Tensor:
        assert before is None and after is None, "a slab is the whole tile"
        depth, rows, columns, channel_count = features.shape[-4:]
        pixels = features.reshape(-1, depth, rows * columns, channel_count).permute(0, 3, 1, 2)
        weights = taps.to(self.dtype)[:, None, :, None]
        mixed = functional.conv2d(pixels, weights, padding=(1, 0), groups=channel_count)
        return mixed.permute(0, 2, 3, 1).reshape(features.shape)

    def add(self, target: Tensor, other: Tensor) -> Tensor:
        if other.shape == target.shape:
            return target + other
        blocks = torch.unflatten(torch.unflatten(target, -2, (-1, 2)), -4, (-1, 2))
        return (blocks + other[..., None, :, None, :]).reshape(target.shape)
