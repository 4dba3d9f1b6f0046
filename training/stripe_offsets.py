"""Train the weights of `lowlight.artifacts.stripe_offsets`. It takes about two minutes on one core.

python training/stripe_offsets.py --data DIRECTORY --output src/lowlight/networks/weights/stripe_offsets.npz
"""

import argparse
from pathlib import Path

import numpy as np
import scenes
import torch
from stripes import generate_photons, simulate_planes

from lowlight.artifacts import stripe_offsets as estimator

SCENE_COUNT, EXAMPLE_COUNT, VALIDATION_COUNT = 600, 1400, 120
# The number of optimiser steps of each stage, each on one example.
STEP_COUNTS = (1500, 3000, 9000)
HIDDEN_COUNT, LEARNING_RATE = 24, 0.006
# The squared error of a denoised image over the variance of its noise, which converts an error to dB lost.
DENOISED_ERROR_RATIO = 0.1


def create_example(rng, exposures):
    """Return the arguments of `estimate_row_offsets`, the true offsets, and a denoised image's error."""
    photons, read_variance = exposures[rng.integers(len(exposures))]
    photons = photons[:: rng.choice([1, -1])] * scenes.draw_log_uniform(rng, 0.5, 2)
    if rng.random() < 0.1:  # a wide plane, whose segments are longer
        others = [exposures[n][0] for n in rng.integers(len(exposures), size=rng.integers(2, 9))]
        photons = np.hstack([photons, *(other * photons.max() / other.max() for other in others)])
    elif rng.random() < 0.7:
        width = min(rng.integers(48, 300), photons.shape[1])
        photons = photons[:, rng.integers(photons.shape[1] - width + 1) :][:, :width]
    if rng.random() < 0.08:  # a straight edge along the rows
        photons[rng.integers(len(photons)) :] += photons.max() * scenes.draw_log_uniform(rng, 0.1, 2)
    planes, noise_sigma = simulate_planes(rng, photons, read_variance, 1)
    sigma = noise_sigma * scenes.draw_log_uniform(rng, 0.2, 4)
    offsets = rng.normal(0, sigma, len(photons))
    plane = planes[0] + offsets[:, None].astype(np.float32)
    # The sigmas are estimates in use.
    sigmas = (np.array([sigma, noise_sigma]) * np.exp(rng.normal(0, 0.1, 2))).tolist()
    return (plane, *sigmas), offsets, DENOISED_ERROR_RATIO * (read_variance + photons.mean())


def compute_loss(estimate_offsets, examples):
    """Return the mean loss in dB that the residual offsets would cause in a denoised image."""
    ratios = [
        np.var(estimate_offsets(*arguments) - offsets) / error for arguments, offsets, error in examples
    ]
    return float(np.mean(10 * np.log10(1 + np.array(ratios))))


def create_tensors(example, stages):
    """Return the inputs and the target of the stage that follows `stages`, in units of the stripes' sigma."""
    arguments, offsets, error = example
    segments, sigma = estimator.measure_segments(*arguments), arguments[1]
    differences = estimator.compute_differences(segments.means) * segments.is_valid
    previous = estimator.estimate_row_offsets(*arguments, stages) / sigma if stages else 0 * offsets
    arrays = *estimator.compute_features(segments, differences, previous), differences, offsets / sigma
    return *map(torch.from_numpy, arrays), error / sigma**2


def train_stage(rng, tensors, initial_weights, step_count):
    """Minimise the loss of `compute_loss`, with gradients through the least-squares solution."""
    row_count = len(tensors[0][3])
    matrix = estimator.compute_differences(np.eye(row_count)).reshape(-1, row_count).astype(float)
    # The normal matrix is linear in the weights: each row of `matrix` adds its outer product.
    entries = [
        (index, i * row_count + j, row[i] * row[j])
        for index, row in enumerate(matrix)
        for i in np.flatnonzero(row)
        for j in np.flatnonzero(row)
    ]
    sources, destinations, products = (torch.tensor(column) for column in zip(*entries, strict=True))
    identity, matrix = torch.eye(row_count, dtype=torch.float64).ravel(), torch.from_numpy(matrix)
    parameters = [torch.tensor(array, dtype=torch.float32, requires_grad=True) for array in initial_weights]
    network = estimator.StageWeights(*parameters)
    optimiser = torch.optim.Adam(parameters, betas=(0.95, 0.999), fused=True)
    for step in range(step_count):
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 50, 1 - step / step_count)
        features, weights, differences, offsets, error = tensors[rng.integers(len(tensors))]
        hidden = torch.addmm(network.hidden_biases, network.hidden_weights, features.flatten(1)).clamp(-1, 1)
        log_factors = torch.addmm(network.output_biases, network.output_weights, hidden)
        weights = weights * log_factors.exp().reshape(weights.shape)
        normal = identity.index_add(0, destinations, weights.sum(-1).ravel()[sources] * products)
        right_hand_side = (weights * differences).sum(-1).ravel().double() @ matrix
        estimate = torch.linalg.solve(normal.reshape(row_count, row_count), right_hand_side)
        optimiser.zero_grad()
        torch.log1p((estimate - offsets).var() / error).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.3)
        optimiser.step()
    return estimator.StageWeights(*(parameter.detach().numpy() for parameter in parameters))


def create_initial_weights(rng, feature_count):
    """Return a network that scales all weights by the same factor."""
    count = len(estimator.DIFFERENCES)
    hidden_weights = rng.normal(0, 0.5 / feature_count**0.5, (HIDDEN_COUNT, feature_count))
    output_biases = np.full((count, 1), -np.log(count))
    return hidden_weights, np.zeros((HIDDEN_COUNT, 1)), np.zeros((count, HIDDEN_COUNT)), output_biases


def generate_exposures(rng, data_directory):
    """Return the training scenes and the validation scenes, which share no recorded plane."""
    with np.load(data_directory / "train2d.npz") as archive:
        planes = list(archive.values())
    training_planes = [plane for index, plane in enumerate(planes) if index % 5]
    return (
        [generate_photons(rng, training_planes) for _ in range(SCENE_COUNT)],
        [generate_photons(rng, planes[::5]) for _ in range(VALIDATION_COUNT)],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory of train2d.npz")
    parser.add_argument("--output", type=Path, required=True, help="the .npz file to write")
    arguments, rng, stages = parser.parse_args(), np.random.default_rng(0), []
    torch.set_num_threads(1)
    exposures, validation_exposures = generate_exposures(rng, arguments.data)
    validation_examples = [create_example(rng, validation_exposures) for _ in range(VALIDATION_COUNT)]
    for step_count in STEP_COUNTS:
        tensors = [create_tensors(create_example(rng, exposures), stages) for _ in range(EXAMPLE_COUNT)]
        initial_weights = stages[-1] if stages else create_initial_weights(rng, len(tensors[0][0]))
        stages.append(train_stage(rng, tensors, initial_weights, step_count))
        del tensors
        loss = compute_loss(
            lambda *inputs: estimator.estimate_row_offsets(*inputs, stages), validation_examples
        )
        print(f"stage {len(stages)}: validation loss {loss:.3f} dB", flush=True)
    np.savez(arguments.output, **dict(zip(stages[0]._fields, zip(*stages, strict=True), strict=True)))


if __name__ == "__main__":
    main()
