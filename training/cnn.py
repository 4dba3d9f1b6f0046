"""Train the network of ``estimate_noise(method="cnn")`` and write its weights into the package.

    pip install -e ".[train]"
    python training/cnn.py

The layers are PoGaIN's without dropout: no example is used twice, so the network cannot overfit. An example
is a few patches of one scene with one noise model. The global average covers all of its patches, as it covers
all the patches of an image in inference.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from skimage import color, data, transform, util
from torch import nn

from lowlight.networks import noise_cnn
from lowlight.networks.noise_cnn import PATCH_SIZE

WEIGHTS_PATH = Path(__file__).resolve().parents[1] / "src/lowlight/networks/weights/noise_cnn.npz"
PHOTOGRAPHS = (
    "astronaut", "brick", "camera", "cat", "cell", "coffee", "coins", "grass", "gravel",
    "hubble_deep_field", "immunohistochemistry", "moon", "page", "retina", "rocket",
)  # fmt: skip
# Wider than the range that the estimator accepts, so that estimates near its limits are not biased inwards.
A_RANGE, B_RANGE = (0.6, 200.0), (0.005, 0.2)
PATCHES_PER_EXAMPLE, BATCH_SIZE = 6, 24


def load_photographs():
    for name in PHOTOGRAPHS:
        image = util.img_as_float32(getattr(data, name)())
        image = color.rgb2gray(image) if image.ndim == 3 else image
        yield image
        yield transform.downscale_local_mean(image, 2)[:-1, :-1]


def generate_dead_leaves(rng, size=256):
    """Return overlapping textured discs of all sizes, which have the edges and spectrum of photographs."""
    texture = ndimage.gaussian_filter(rng.standard_normal((size, size)), rng.uniform(0.5, 3))
    texture /= texture.std()
    image, (y, x) = np.full((size, size), rng.random()), np.ogrid[:size, :size]
    for radius in np.sort(rng.uniform(1e-4, 0.1, 300) ** -0.7)[::-1] / 2:
        mask = (y - rng.uniform(0, size)) ** 2 + (x - rng.uniform(0, size)) ** 2 < radius**2
        image[mask] = rng.random() * (1 + rng.exponential(0.06) * texture[mask])
    return ndimage.gaussian_filter(image, rng.uniform(0.4, 1.5)).clip(0, 1)


def generate_example(rng, scenes):
    """Return noisy patches of one scene, and their noise parameters (a, b)."""
    scene = np.rot90(scenes[rng.integers(len(scenes))], rng.integers(4))
    corners = rng.integers(0, np.subtract(scene.shape, PATCH_SIZE), (PATCHES_PER_EXAMPLE, 2))
    clean = np.stack([scene[y : y + PATCH_SIZE, x : x + PATCH_SIZE] for y, x in corners])
    clean = (1 - clean if rng.random() < 0.2 else clean).clip(0, 1) ** np.exp(rng.uniform(-0.4, 0.7))
    clean *= rng.uniform(0.6, 1 / max(clean.max(), 0.5))
    a = np.exp(rng.uniform(*np.log(A_RANGE))) if rng.random() < 0.6 else rng.uniform(5, 120)
    b = rng.uniform(*B_RANGE)
    return rng.poisson(a * clean) / a + b * rng.standard_normal(clean.shape, np.float32), (a, b)


def build_layer(shape):
    """Return the modules of a `noise_cnn.LayerShape`."""
    if shape.is_convolution:
        layer = nn.Sequential(nn.Conv2d(shape.input_count, shape.output_count, 3, padding=1))
    else:
        layer = nn.Sequential(nn.Linear(shape.input_count, shape.output_count))
    if shape.has_relu:
        layer.append(nn.ReLU(inplace=True))
    if shape.has_batch_norm:
        layer.append((nn.BatchNorm2d if shape.is_convolution else nn.BatchNorm1d)(shape.output_count))
    return layer


class TrainableNetwork(nn.Module):
    """Implements `noise_cnn.LayerOperations` with trainable PyTorch modules."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(build_layer(shape) for shape in noise_cnn.LAYER_SHAPES)
        first, *_, bottleneck, last = (layer[0] for layer in self.layers)
        with torch.no_grad():
            # Most filters start with a mean of zero, so that the image's intensity does not mask the noise.
            first.weight[4:] -= first.weight[4:].mean((2, 3), keepdim=True)
            first.bias[4:] = 0
            bottleneck.bias.fill_(1)  # it has only four units, so every ReLU must start active
            last.bias.copy_(torch.tensor([20, 0.07]).log() - last.weight.sum(1))

    def apply_layer(self, index, values):
        return self.layers[index](values)

    def apply_max_pool(self, values):
        return nn.functional.max_pool2d(values, 2)

    def average_pixels(self, values):
        return values.mean((2, 3))

    def forward(self, patches):
        """Return (a, b) for each example of `patches`, whose shape is (example, patch, row, column)."""
        inputs = patches.reshape(-1, 1, PATCH_SIZE, PATCH_SIZE).contiguous(memory_format=torch.channels_last)
        mean_features = noise_cnn.extract_features(self, inputs).unflatten(0, patches.shape[:2]).mean(1)
        return noise_cnn.predict_log_parameters(self, mean_features).exp()

    def export_weights(self):
        """Yield the weights as (inputs, outputs) matrices, and each batch norm as a scale and a shift."""
        for index, (shape, layer) in enumerate(zip(noise_cnn.LAYER_SHAPES, self.layers, strict=True)):
            yield f"weight{index}", layer[0].weight.flatten(1).T
            yield f"bias{index}", layer[0].bias
            if shape.has_batch_norm:
                norm = layer[-1]
                scale = norm.weight / (norm.running_var + norm.eps).sqrt()
                yield f"scale{index}", scale
                yield f"shift{index}", norm.bias - scale * norm.running_mean


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=9000)
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    scenes = [*load_photographs(), *(generate_dead_leaves(rng) for _ in range(30))]
    scenes = [scene.astype(np.float32) for scene in scenes]
    network = TrainableNetwork().to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=args.steps, pct_start=0.1)
    errors = []
    for step in range(1, args.steps + 1):
        if step == int(0.7 * args.steps):
            network.eval()  # freeze the batch norms, because the statistics of a small batch add noise
        batch = zip(*(generate_example(rng, scenes) for _ in range(BATCH_SIZE)), strict=True)
        patches, truth = (torch.from_numpy(np.array(values, np.float32)) for values in batch)
        error = (network(patches) / truth - 1).abs().mean(0)
        optimiser.zero_grad()
        error.mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        schedule.step()
        errors.append(error.detach().numpy())
        if step % 250 == 0:
            a_error, b_error = 100 * np.mean(errors[-250:], axis=0)
            print(f"step {step}: mean error {a_error:.1f} % on a, {b_error:.1f} % on b", flush=True)
    with torch.no_grad():
        arrays = {name: array.detach().numpy() for name, array in network.export_weights()}
        # One input and PyTorch's output for it, with which the tests check the NumPy implementation.
        probe = {"probe": patches[0, :2].numpy(), "probe_answer": network(patches[:1, :2])[0].numpy()}
    np.savez_compressed(args.output, format=noise_cnn.WEIGHTS_FORMAT, **arrays, **probe)


if __name__ == "__main__":
    main()
