"""Fit the perceptron that predicts the default denoiser's error. It takes about a minute on one core.

python training/error_map.py --data DIRECTORY
"""

import argparse
from pathlib import Path

import numpy as np
import scenes
import torch
from deconvolution_scenes import crop_recorded_plane
from fusion import WEIGHTS_DIRECTORY, simulate_tile

from lowlight.core.progress import ExecutionContext
from lowlight.denoising.auto import AutoDenoiser
from lowlight.denoising.error_map import apply_perceptron, compute_error_conditions, compute_error_features

TILE_COUNT, PIXELS_PER_TILE, HIDDEN_COUNT = 900, 700, 16
STEP_COUNT, BATCH_SIZE = 4000, 4096


def generate_example(rng, data_directory):
    """Return the features, the conditions and the error in sigmas of random pixels of a denoised tile."""
    choice, depth = rng.random(), int(rng.choice([2, 4, 8, 12]))
    if choice < 0.35:
        scene = crop_recorded_plane(rng, (1, 96, 96), data_directory, ("fluo", "astro"))
    elif choice < 0.75:
        scene = scenes.generate_plane(rng, (1, 96, 96))
    else:
        scene = (scenes.generate_volume if choice < 0.88 else scenes.generate_movie)(rng, (depth, 48, 48))
    tile, truth = simulate_tile(rng, scene, is_movie=choice >= 0.88)
    result = AutoDenoiser().restore_tile(tile, ExecutionContext())
    features, sigma = compute_error_features(tile, tile.counts, result)
    indices = rng.choice(result.size, PIXELS_PER_TILE)
    return (
        np.stack([values.ravel()[indices] for values in features], 1),
        np.tile(compute_error_conditions(tile), (PIXELS_PER_TILE, 1)),
        ((result - truth) / sigma).ravel()[indices],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory of train2d.npz")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    examples = [generate_example(rng, args.data) for _ in range(TILE_COUNT)]
    features, conditions, errors = (
        torch.tensor(np.concatenate(part)).float() for part in zip(*examples, strict=True)
    )
    torch.manual_seed(0)
    shapes = {
        "features": (features.shape[1], HIDDEN_COUNT), "conditions": (conditions.shape[1], HIDDEN_COUNT),
        "hidden_bias": (HIDDEN_COUNT,), "output": (HIDDEN_COUNT,), "output_bias": (1,),
    }  # fmt: skip
    weights = {name: (0.2 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}
    optimiser = torch.optim.Adam(weights.values())
    for step in range(STEP_COUNT):
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / STEP_COUNT)
        batch = torch.randint(len(errors), (BATCH_SIZE,))
        log_error = apply_perceptron(weights, features[batch], conditions[batch])
        # The Gaussian negative log-likelihood, whose minimum is at the RMS error.
        loss = (log_error + 0.5 * ((errors[batch] ** 2 + 1e-4) / (2 * log_error).exp()).clamp_max(100)).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    is_covered = errors.abs() < 2 * apply_perceptron(weights, features, conditions).exp()
    print(f"{100 * is_covered.float().mean():.1f} % of the training pixels are within 2 std")
    np.savez(WEIGHTS_DIRECTORY / "error_map.npz", **{name: w.detach().numpy() for name, w in weights.items()})


if __name__ == "__main__":
    main()
