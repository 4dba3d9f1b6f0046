"""Train a network of the default deconvolution.

    python training/deconvolution.py plane --data DIRECTORY --seconds 3000 --output deconvolve_plane.npz
    python training/deconvolution.py volume --data DIRECTORY --seconds 2000 --scenes 900 --psfs 600 \\
        --start deconvolve_plane.npz --output deconvolve_volume.npz

The packaged weights had about 6,000 steps each, on one CPU core, in runs that continued from each other.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from deconvolution_scenes import generate_sharp_scene
from degradation import BACKEND, create_examples
from psfs import generate_psf_pair
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lowlight.backends.torch_layers import TorchLayerOperations
from lowlight.deconvolution.solvers.fusion_maps import describe_psf
from lowlight.deconvolution.solvers.iterate_fusion import IterateFusionSolver, select_iteration_count
from lowlight.networks.deconvolution_unet import DeconvolutionNetwork, get_layer_shapes

CONDITION_COUNT, EMBEDDING_SIZE = 42, 48
# The grid's shape, and each (example count, image shape) that the steps cycle through. Sides that are not
# multiples of the network's stride teach it the padding at the far edges.
GRID_SHAPES = {"plane": (1, 120, 120), "volume": (32, 64, 64)}
BATCHES = {
    "plane": [(7, (1, 96, 96)), (7, (1, 91, 85))],
    "volume": [(2, (20, 48, 48)), (2, (18, 45, 43)), (2, (24, 40, 48)), (3, (8, 48, 48))],
}
STUDENT_DEGREES = 8
AVERAGE_DECAY, REPORT_INTERVAL = 0.993, 200


class NetworkParameters(nn.Module):
    """The parameters of one `DeconvolutionNetwork`."""

    def __init__(self, is_volume):
        super().__init__()
        self.is_volume, shapes = is_volume, get_layer_shapes(is_volume)
        self.embedding = nn.Linear(CONDITION_COUNT, EMBEDDING_SIZE)
        self.weights, self.biases, self.depth_taps = nn.ParameterDict(), nn.ModuleDict(), nn.ParameterDict()
        for name, (kernel_size, input_count, output_count) in shapes.items():
            gain = 0.02 if name == "exit" else 0.7 if name.startswith("up") else 1.2
            weights = torch.randn(output_count, input_count, kernel_size, kernel_size)
            self.weights[name] = weights * gain / (kernel_size * input_count**0.5)
            self.biases[name] = nn.Linear(EMBEDDING_SIZE, output_count)
            for parameter in self.biases[name].parameters():
                parameter.data *= 0.1
            if is_volume and kernel_size == 3 and name not in ("entry", "exit"):
                taps = torch.tensor([[0, 1, 0], [0.25, 0.5, 0.25], [0.4, 0.6, 0], [0, 0.6, 0.4]])
                self.depth_taps[name] = taps.repeat(input_count // len(taps), 1)

    def bind_conditions(self, conditions):
        """Return the network for one batch of examples."""
        operations = TorchLayerOperations(conditions.device)
        parameters = {
            name: operations.load_weights(values) if name.startswith("weights.") else values
            for name, values in self.named_parameters()
        }
        return DeconvolutionNetwork(operations, parameters, conditions, self.is_volume)


def compute_loss(parameters, examples):
    """Return the loss in nats, and its first term: the logarithm of each example's RMS error in sigmas."""
    solver = IterateFusionSolver(
        BACKEND, examples.operator, parameters.bind_conditions(examples.conditions), examples.counts,
        examples.denoised, examples.read_variance, examples.shot_gain, examples.psf_norm,
    )  # fmt: skip
    grid, std, _, sigma = solver.solve(examples.iteration_count)

    def average(values):
        return (values * examples.is_scored).sum((1, 2, 3)) / (examples.is_scored.sum((1, 2, 3)) + 1)

    squared_error = (grid[(..., *examples.operator.observed_window)] - examples.truth) ** 2
    # An error under 4 % of the noise is negligible; without this floor, blank examples would dominate.
    min_variance = (0.04 * sigma) ** 2
    global_loss = 0.5 * (average(squared_error + min_variance) / (average(sigma**2) + 1e-6) + 1e-6).log()
    # Student's likelihood trains the error map, and weights faint regions as much as bright ones.
    variance = std**2 + 0.1 * min_variance
    surprise = torch.log1p(squared_error / (variance * (STUDENT_DEGREES - 1)))
    local_loss = average(0.5 * (variance / sigma**2).log() + (STUDENT_DEGREES + 1) / 2 * surprise)
    return (0.75 * global_loss + 0.25 * local_loss).mean(), global_loss.mean()


class Optimiser:
    """Muon (momentum with orthogonalised updates) for the hidden convolutions, and Adam for the rest."""

    def __init__(self, parameters):
        self.matrices, self.others = [], []
        for name, parameter in parameters.named_parameters():
            (self.matrices if name.startswith("weights.") and "exit" not in name else self.others).append(
                parameter
            )
        self.momenta = [torch.zeros_like(matrix) for matrix in self.matrices]
        self.adam = torch.optim.Adam(self.others, betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def update_parameters(self, rate):
        if not nn.utils.clip_grad_norm_(self.matrices + self.others, 1.0).isfinite():
            return
        self.adam.param_groups[0]["lr"] = 0.2 * rate
        self.adam.step()
        for matrix, momentum in zip(self.matrices, self.momenta, strict=True):
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95).flatten(1)
            update /= update.norm() + 1e-12
            for _ in range(5):  # Newton-Schulz iteration
                gram = update @ update.T
                update = torch.addmm(
                    update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445
                )
            matrix.mul_(1 - 0.03 * rate).sub_(update.reshape(matrix.shape), alpha=rate)


def generate_pool(kind, data_directory, scene_count, psf_count):
    seeds = np.random.SeedSequence().spawn(scene_count + psf_count)
    psfs = [generate_psf_pair(seed, kind == "volume") for seed in seeds[scene_count:]]
    arrays = {
        "scenes": [
            generate_sharp_scene(seed, GRID_SHAPES[kind], data_directory) for seed in seeds[:scene_count]
        ],
        "psfs": psfs,
        "iteration_counts": [select_iteration_count(given_psf) for _, given_psf in psfs],
        "descriptors": [describe_psf(given_psf) for _, given_psf in psfs],
    }
    return {name: torch.tensor(np.array(values)) for name, values in arrays.items()}


def save_weights(parameters, path):
    np.savez(path, **{name: values.half().numpy() for name, values in parameters.state_dict().items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=list(GRID_SHAPES))
    parser.add_argument("--data", type=Path, required=True, help="directory of train2d.npz and train3d.npz")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--start", type=Path, help="weights to continue from")
    parser.add_argument(
        "--seconds", type=float, default=500, help="total duration, with the scene generation"
    )
    parser.add_argument("--rate", type=float, default=0.008)
    parser.add_argument("--scenes", type=int, default=6000)
    parser.add_argument("--psfs", type=int, default=1500)
    args = parser.parse_args()
    deadline = time.time() + args.seconds
    pool = generate_pool(args.kind, args.data, args.scenes, args.psfs)
    parameters = NetworkParameters(args.kind == "volume")
    if args.start:  # a volume's network can start from a plane's, whose other layers are ignored
        arrays = np.load(args.start)
        parameters.load_state_dict(
            {name: torch.tensor(array) for name, array in arrays.items()}, strict=False
        )
    optimiser = Optimiser(parameters)
    average = AveragedModel(parameters, multi_avg_fn=get_ema_multi_avg_fn(AVERAGE_DECAY))
    start_time, history = time.time(), []
    while (fraction := (time.time() - start_time) / (deadline - start_time)) < 1:
        example_count, image_shape = BATCHES[args.kind][len(history) % len(BATCHES[args.kind])]
        examples = create_examples(pool, example_count, image_shape)
        loss, log_error = compute_loss(parameters, examples)
        parameters.zero_grad()
        loss.backward()
        optimiser.update_parameters(args.rate * min((len(history) + 1) / 60, 1 - fraction))
        average.update_parameters(parameters)
        history.append([value.item() for value in (loss, log_error)])
        if len(history) % REPORT_INTERVAL == 0:
            print(
                f"{fraction:.2f}, step {len(history)}:",
                np.nanmean(history[-REPORT_INTERVAL:], 0).round(3),
                flush=True,
            )
            save_weights(average.module, args.output)
    save_weights(average.module, args.output)


if __name__ == "__main__":
    main()
