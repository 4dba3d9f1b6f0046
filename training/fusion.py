"""Train the U-Net that fuses the default denoiser's estimates. Requires the extra `train`.

    python training/fusion.py plane --steps 80000 --rate 0.006
    python training/fusion.py volume --steps 40000 --rate 0.005 \\
        --start src/lowlight/networks/weights/plane.npz

This takes about 90 minutes on one core. The packaged weights were trained for about as many steps, in several
runs that each started from the previous result.
"""

import argparse
from pathlib import Path

import numpy as np
import scenes
import torch
from scenes import draw_log_uniform
from scipy import fft

from lowlight.backends.torch_network import TorchNetworkOperations
from lowlight.core.progress import ExecutionContext
from lowlight.denoising.fusion import features
from lowlight.denoising.fusion.estimates import compute_estimates
from lowlight.networks import unet
from lowlight.noise.model import Correlation
from lowlight.restoration import Tile

WEIGHTS_DIRECTORY = Path(__file__).resolve().parents[1] / "src/lowlight/networks/weights"
# The photon map and the four conditions, which are the last input channels.
COARSE_INPUT_COUNT = 5
BATCH_SIZE, CROP_SIZE = 16, 64
INITIAL_POOL_SIZE, MAX_POOL_SIZE = 300, 8000


def correlate_noise(rng, noise, second_noise):
    """Return correlated `noise`, and the inexact `Correlation` that an estimator might report for it.

    `second_noise` is an independent draw with the same variance.
    """
    ky, kx = np.meshgrid(
        *(2 * np.pi * fft.fftfreq(size) for size in noise.shape[1:]), indexing="ij", sparse=True
    )
    correlation, power, model_error = Correlation(), np.ones(noise.shape[1:]), 0.04 * (rng.random() < 0.3)
    choice = rng.random()
    if choice < 0.08:  # a colour camera, whose missing samples are interpolated and then sharpened
        lattice = np.indices(noise.shape[1:]) % 2
        is_sampled = lattice.sum(0) == 0 if rng.random() < 0.6 else lattice.sum(0) % 2 == 0
        noise = noise * is_sampled + 0.5 * second_noise * ~is_sampled
        noise = noise / np.sqrt(is_sampled.mean() * 0.75 + 0.25)
        sharpening = 1 + rng.uniform(0, 0.5) * (2 - np.cos(ky) - np.cos(kx))
        response = (1 + np.cos(ky)) * (1 + np.cos(kx)) * sharpening
        power, model_error = response**2 / np.mean(response**2) + draw_log_uniform(rng, 0.002, 0.05), 0.2
        if rng.random() < 0.6:
            # Red and blue take their detail from green, and their own sparse samples add low-frequency power.
            power *= 1 + rng.uniform(1, 4) * np.exp(-(ky**2 + kx**2) / draw_log_uniform(rng, 0.55, 0.85) ** 2)
        correlation = Correlation(*[rng.uniform(0.68, 0.85)] * 2, draw_log_uniform(rng, 0.003, 0.05))
    elif choice < 0.36:
        widths = draw_log_uniform(rng, 0.3, 1.1) * np.exp(0.1 * rng.normal(size=2)) * [rng.random() < 0.75, 1]
        correlation = Correlation(
            *rng.permutation(widths).tolist(), rng.uniform(0, 0.5) ** 2 * (rng.random() < 0.6)
        )
        power = np.abs(fft.fft2(correlation.autocorrelation(6), noise.shape[1:]))
        power += draw_log_uniform(rng, 0.001, 0.04) * (rng.random() < 0.4)
        model_error = rng.uniform(0, 0.25)
    if model_error == 0:
        return noise, correlation
    ripple = sum(rng.normal() * np.cos(i * ky) * np.cos(j * kx) for i in range(3) for j in range(3))
    return fft.ifft2(fft.fft2(noise) * np.sqrt(power * np.exp(model_error * ripple * 0.7))).real, correlation


def simulate_tile(rng, scene, is_movie=False):
    """Return a noisy tile of `scene` and its ground truth. The noise model is inexact, like an estimate."""
    peak = draw_log_uniform(rng, 2, 400) if rng.random() < 0.8 else draw_log_uniform(rng, 0.15, 30000)
    photons = scene / (scene.max() + 1e-12) * peak
    photons = photons + (rng.random() < 0.5) * peak * draw_log_uniform(rng, 0.003, 0.5)
    has_shot_noise = rng.random() < 0.88
    if has_shot_noise:
        read_noise = draw_log_uniform(rng, 0.3, 3) * (rng.random() < 0.55)
    else:
        read_noise = np.sqrt(peak) * draw_log_uniform(rng, 0.3, 1.5)
    noise = read_noise * rng.standard_normal(scene.shape)
    if has_shot_noise and rng.random() < 0.2:  # a photomultiplier, whose pulse heights are gamma-distributed
        order = draw_log_uniform(rng, 1, 6)
        noise += rng.gamma(order * rng.poisson(photons * (1 + 1 / order))) / (order + 1) - photons
    elif has_shot_noise:
        noise += rng.poisson(photons) - photons
    second_noise = np.sqrt(photons * has_shot_noise + read_noise**2) * rng.standard_normal(scene.shape)
    noise, correlation = correlate_noise(rng, noise, second_noise)
    gain_error = np.exp(rng.choice([0.03, 0.03, 0.1, 0.2]) * rng.normal())
    unit = gain_error if has_shot_noise else read_noise * np.sqrt(gain_error)
    tile = Tile(
        ((photons + noise) / unit).astype(np.float32),
        has_shot_noise=has_shot_noise,
        read_variance=read_noise**2 / gain_error if has_shot_noise else 1.0,
        correlation=correlation,
        is_movie=is_movie,
    )
    return tile, photons / unit


def generate_example(rng, kind):
    """Return a tile's full-resolution maps (features, target, loss weight), photon maps and conditions."""
    if kind == "plane":
        tile, truth = simulate_tile(rng, scenes.generate_plane(rng, (1, 128, 128)))
    else:
        is_movie = rng.random() < 0.5
        shape = (int(rng.choice([2, 3, 5, 8, 12, 16, 16, 16])), 64, 64)
        generate_scene = scenes.generate_movie if is_movie else scenes.generate_volume
        tile, truth = simulate_tile(rng, generate_scene(rng, shape), is_movie)
    estimates = compute_estimates(tile, ExecutionContext())
    target = (truth - estimates.convert_to_counts(estimates.grouped)) / estimates.sigma
    # Half of the loss is in sigmas and half in counts, each relative to the error of the grouped estimate.
    variance = np.broadcast_to(estimates.sigma**2, truth.shape)
    weight = 1 / (np.mean(target**2) + 0.004)
    weight = weight + variance / (np.mean(variance * target**2) + 0.004 * variance.mean())
    labels = np.stack([np.clip(target, -50, 50), np.minimum(weight / 2, 6e4)], 1)
    maps = np.concatenate([features.compute_feature_maps(estimates, tile), labels], 1)
    arrays = maps, features.compute_photon_map(estimates, tile), features.compute_conditions(tile)
    return tuple(torch.tensor(array, dtype=torch.float16) for array in arrays)


def sample_batch(rng, pool):
    """Return randomly cropped and flipped maps, photon maps and conditions from the examples in `pool`."""
    crops, half_size = [], CROP_SIZE // 2
    for index in rng.integers(len(pool), size=BATCH_SIZE):
        maps, photon_map, conditions = pool[index]
        z, (y, x) = rng.integers(len(maps)), rng.integers(photon_map.shape[-1] - half_size + 1, size=2)
        map_crop = maps[z, :, 2 * y : 2 * y + CROP_SIZE, 2 * x : 2 * x + CROP_SIZE]
        crops.append((map_crop, photon_map[z, y : y + half_size, x : x + half_size], conditions))
    flip_axes = [axis for axis in (-2, -1) if rng.random() < 0.5]
    maps, photon_map, conditions = (torch.stack(tensors).float() for tensors in zip(*crops, strict=True))
    return maps.flip(flip_axes), photon_map.flip(flip_axes), conditions


def orthogonalise_gradient(gradient):
    """Return the nearest semi-orthogonal matrix, by Newton-Schulz iteration, as in the Muon optimiser."""
    matrix = gradient.flatten(1) / (gradient.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix.view(gradient.shape)


def initialise_layers(network_input_count, initial_path):
    """Return each layer's (weight, bias): random, or read from `initial_path` if that is given."""
    layers, initial_layers = {}, initial_path and unet.read_layers(initial_path)
    for name, (size, input_count, output_count) in unet.LAYER_SHAPES.items():
        input_count = input_count or network_input_count
        weight = (
            torch.randn(output_count, input_count, size, size) * (1.5 / (input_count * size * size)) ** 0.5
        )
        weight, bias = weight * (0.02 if name == "exit" else 1), torch.zeros(output_count)
        if initial_layers:
            loaded, bias = (torch.tensor(array).float() for array in initial_layers[name])
            loaded = loaded.permute(3, 2, 0, 1)
            # The channels of the maps that only a volume has precede the coarse inputs.
            added = 0.1 * weight[:, : input_count - loaded.shape[1]]
            weight = torch.cat([loaded[:, :-COARSE_INPUT_COUNT], added, loaded[:, -COARSE_INPUT_COUNT:]], 1)
        weight = weight.contiguous(memory_format=torch.channels_last)
        layers[name] = weight.requires_grad_(), bias.requires_grad_()
    return layers


def save_layers(layers, path):
    arrays = {
        name: (weight.detach().permute(2, 3, 1, 0).numpy(), bias.detach().numpy())
        for name, (weight, bias) in layers.items()
    }
    unet.write_layers(path, arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["plane", "volume"])
    parser.add_argument("--steps", type=int, default=30000)
    parser.add_argument("--rate", type=float, default=0.012, help="peak learning rate")
    parser.add_argument("--start", type=Path, help="initial weights")
    parser.add_argument("--out", type=Path, help="output path; the packaged weights by default")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    pool = [generate_example(rng, args.kind) for _ in range(INITIAL_POOL_SIZE)]
    layers = initialise_layers(4 * (pool[0][0].shape[1] - 2) + COARSE_INPUT_COUNT, args.start)
    bias_optimiser = torch.optim.Adam([bias for _, bias in layers.values()], betas=(0.9, 0.99))
    momenta = {name: torch.zeros_like(weight) for name, (weight, _) in layers.items()}
    mean_error_ratio = 1.0
    for step in range(args.steps):
        if step % (2 if args.kind == "plane" else 3) == 0:  # new examples prevent overfitting
            pool = [*pool[-MAX_POOL_SIZE:], generate_example(rng, args.kind)]
        maps, photon_map, conditions = sample_batch(rng, pool)
        target, loss_weight = maps[:, -2], maps[:, -1]
        with torch.autocast("cpu", torch.bfloat16):
            correction = unet.apply_unet(TorchNetworkOperations(layers), maps[:, :-2], photon_map, conditions)
        errors = (loss_weight * (correction - target) ** 2).mean((1, 2))
        torch.log(errors + 2).mean().backward()
        learning_rate = args.rate * min((step + 1) / 100, 1.25 * (1 - step / args.steps) + 0.005, 1)
        bias_optimiser.param_groups[0]["lr"] = learning_rate / 10
        bias_optimiser.step()
        bias_optimiser.zero_grad()
        with torch.no_grad():
            for name, (weight, _) in layers.items():
                momenta[name].lerp_(weight.grad, 0.05)
                update = orthogonalise_gradient(weight.grad.lerp(momenta[name], 0.95).contiguous())
                layer_rate = learning_rate * (0.15 if name == "exit" else 1)
                weight.mul_(1 - 0.02 * learning_rate).sub_(update, alpha=layer_rate)
                weight.grad = None
        baseline_error = (loss_weight * target**2).mean()
        mean_error_ratio += 0.002 * (float(errors.detach().mean() / baseline_error) - mean_error_ratio)
        if step % 500 == 499 or step == args.steps - 1:
            improvement = -10 * np.log10(mean_error_ratio)
            print(f"step {step + 1}: {improvement:.3f} dB over the grouped estimate", flush=True)
            save_layers(layers, args.out or WEIGHTS_DIRECTORY / f"{args.kind}.npz")


if __name__ == "__main__":
    main()
