"""Turns sharp scenes into training examples: point sources, blur, noise, saturation and masks."""

import math
from typing import NamedTuple

import torch

from lowlight.backends import LinearOperator, get_backend
from lowlight.core.progress import ExecutionContext
from lowlight.denoising.auto import AutoDenoiser
from lowlight.noise.model import Correlation
from lowlight.operators.filters import compute_gaussian_taps
from lowlight.restoration import Tile

BACKEND = get_backend("torch:cpu")
_POINT_COUNT = 128
# The sigma, in pixels, with which an unresolved source appears in the target.
_POINT_SIGMA = 0.67


class Examples(NamedTuple):
    """Arrays of shape (example, depth, rows, columns), or shapes that broadcast to it, in photoelectrons."""

    operator: LinearOperator
    counts: torch.Tensor
    denoised: torch.Tensor
    read_variance: torch.Tensor
    shot_gain: torch.Tensor
    conditions: torch.Tensor
    psf_norm: torch.Tensor
    iteration_count: int
    truth: torch.Tensor
    is_scored: torch.Tensor


class Sampler:
    """Draws one random number per example."""

    def __init__(self, example_count, device):
        self.shape, self.device = (example_count, 1, 1, 1), device

    def draw_uniform(self, low=0.0, high=1.0):
        return low + (high - low) * torch.rand(self.shape, device=self.device)

    def draw_log_uniform(self, low, high):
        return self.draw_uniform(math.log(low), math.log(high)).exp()

    def draw_flag(self, probability):
        return self.draw_uniform() < probability

    def draw_indices(self, count):
        return torch.randint(count, self.shape[:1], device=self.device)


def smooth(block, sigma):
    taps = compute_gaussian_taps(sigma)
    return BACKEND.apply_separable_filter(block, [(1,), taps, taps])


def draw_scenes(sampler, pool):
    """Return randomly reflected scenes of the pool, with a maximum of 1."""
    scene = pool[sampler.draw_indices(len(pool))].float()
    for dim in (1, 2, 3):
        scene = torch.where(sampler.draw_flag(0.5), scene, scene.flip(dim))
    scene = torch.where(sampler.draw_flag(0.5), scene, scene.transpose(2, 3))
    return scene ** (2 * sampler.draw_log_uniform(0.85, 1.2))


def render_points(sampler, shape, fluxes):
    """Return points at random sub-pixel positions, as the blur's input and as the target."""
    width = torch.where(sampler.draw_flag(0.55), 0, sampler.draw_log_uniform(0.67, 1.6))[..., 0]
    # Half of the fields with resolved sources also hold unresolved ones.
    width = width * (sampler.draw_flag(0.5)[..., 0] | (torch.rand_like(fluxes) < 0.5))
    inputs, targets = [], []
    for axis, size in enumerate(shape):
        position = torch.rand_like(fluxes) * (size - 1)
        distance = (torch.arange(size, device=fluxes.device) - position).abs()
        gaussian = (-0.5 * (distance / (width * (1 if axis else 0.75)).clamp_min(_POINT_SIGMA)) ** 2).softmax(
            -1
        )
        # Cubic interpolation shifts a point without widening it.
        inner, outer = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (distance - 1) * (distance - 2) ** 2
        cubic = torch.where(distance < 1, inner, outer * (distance < 2))
        inputs.append(torch.where(width > 0, gaussian, cubic / cubic.sum(-1, True)))
        targets.append(gaussian)
    return [
        (((fluxes * z)[..., None] * y[:, :, None]).flatten(2).mT @ x).reshape(-1, *shape)
        for z, y, x in (inputs, targets)
    ]


def correlate_noise(sampler, noise):
    """Return `noise`, for some examples correlated at constant variance, and the conditions that say how."""
    is_correlated = sampler.draw_flag(0.2)
    tap_x = is_correlated * sampler.draw_uniform(0, 0.75) ** 2
    tap_y = tap_x * torch.where(sampler.draw_flag(0.5), 1, sampler.draw_uniform())
    conditions, power = [], 1
    for dim, tap in ((2, tap_y), (3, tap_x)):
        norm = 1 + 2 * tap**2
        noise = (noise + tap * (noise.roll(1, dim) + noise.roll(-1, dim))) / norm.sqrt()
        conditions.append(4 * tap / norm)
        power = power * (1 + 2 * tap) ** 2 / norm
    return noise, torch.cat([*conditions, power.log() / 2], 1).flatten(1)


def draw_missing_pixels(sampler, image):
    """Return a mask of single pixels, columns, a rectangle or a border for a fifth of the examples."""
    plane = image[:, :1]
    mask = torch.rand_like(plane) < sampler.draw_flag(0.1) * sampler.draw_log_uniform(3e-4, 0.05)
    mask |= torch.rand_like(plane[:, :, :1]) < sampler.draw_flag(0.03) * 0.02
    is_inside = sampler.draw_flag(0.1)
    for dim in (2, 3):
        size = image.shape[dim]
        index = torch.arange(size, device=image.device).reshape(-1, *[1] * (3 - dim))
        half_width = sampler.draw_log_uniform(1, size / 3) * (1 + 9 * sampler.draw_flag(0.2 * (dim == 2)))
        is_inside = is_inside & ((index - sampler.draw_uniform(0, size)).abs() < half_width)
    return (mask | is_inside).expand_as(image)


def denoise_example(counts, read_variance, shot_gain, noise_conditions):
    """Apply the default denoiser, with the Gaussian correlation that has the noise's lag-1 values."""
    widths = [
        (-4 * math.log(twice_lag / 2)) ** -0.5 if twice_lag > 0.04 else 0
        for twice_lag in noise_conditions[:2].tolist()
    ]
    variance = (
        read_variance.numpy() if read_variance.max() > read_variance.min() else float(read_variance.max())
    )
    tile = Tile(counts.contiguous().numpy(), bool(shot_gain), variance, Correlation(*widths))
    return torch.tensor(AutoDenoiser().restore_tile(tile, ExecutionContext()))


def create_examples(pool, example_count, image_shape):
    """Draw examples of `image_shape` from `pool`, a dict of scenes, PSF pairs and PSF descriptors."""
    grid_shape = pool["scenes"].shape[1:]
    sampler = Sampler(example_count, pool["scenes"].device)
    # The examples of a batch share one iteration count.
    is_eligible = (
        pool["iteration_counts"] == pool["iteration_counts"][sampler.draw_indices(len(pool["psfs"]))[0]]
    )
    indices = is_eligible.float().multinomial(example_count, replacement=True)
    true_operator, operator = (
        BACKEND.create_convolution(pool["psfs"][indices, n], image_shape, grid_shape=tuple(grid_shape))
        for n in (0, 1)
    )
    window = (..., *operator.observed_window)
    scene = draw_scenes(sampler, pool["scenes"])
    scene = scene + sampler.draw_flag(0.2) * sampler.draw_log_uniform(0.05, 1) * draw_scenes(
        sampler, pool["scenes"]
    )
    blurred = true_operator.apply_forward(scene)
    peak = torch.where(
        sampler.draw_flag(0.75), sampler.draw_log_uniform(8, 1500), sampler.draw_log_uniform(0.2, 4e4)
    )
    scale = peak / (0.7 * blurred.amax((1, 2, 3), True) + 0.05) * ~sampler.draw_flag(0.06)
    sky = torch.where(
        sampler.draw_flag(0.7),
        peak * sampler.draw_log_uniform(1e-3, 0.3),
        sampler.draw_log_uniform(0.02, 1e4),
    )
    sky = sky * ~sampler.draw_flag(0.25)
    extended, blurred = scene[window] * scale + sky, blurred * scale + sky

    shot_gain = (~sampler.draw_flag(0.07)).float()
    read_variance = sampler.draw_flag(0.75) * sampler.draw_log_uniform(0.05, 40)
    mean_level = blurred.mean((1, 2, 3), True).relu()
    # A known additive background, such as far haze, adds variance and no signal.
    haze = (
        smooth(blurred, 9).relu()
        * sampler.draw_flag(0.25 if grid_shape[0] > 1 else 0.05)
        * sampler.draw_uniform(0, 2)
    )
    read_variance = read_variance + haze + (1 - shot_gain) * (mean_level + 1)

    # Signal-to-noise ratios follow a power law between random limits.
    unit_flux = (
        (shot_gain * mean_level + read_variance.mean((1, 2, 3), True) + 0.05)
        / pool["psfs"][indices, 0].square().sum((1, 2, 3), True)
    ).sqrt()
    point_count = sampler.draw_flag(0.3) * sampler.draw_log_uniform(3, _POINT_COUNT)
    random = torch.rand((example_count, _POINT_COUNT, 1), device=scene.device)
    min_snr = sampler.draw_log_uniform(2, 25)
    snr_range = torch.where(
        sampler.draw_flag(0.8),
        sampler.draw_log_uniform(2, 30),
        sampler.draw_log_uniform(30, 1000 if grid_shape[0] == 1 else 100),
    )
    fluxes = (unit_flux * min_snr)[..., 0] * snr_range[..., 0] ** random ** sampler.draw_log_uniform(1, 6)[
        ..., 0
    ]
    fluxes = fluxes * (torch.arange(_POINT_COUNT, device=scene.device)[:, None] < point_count[..., 0])
    points, point_targets = render_points(sampler, grid_shape, fluxes)
    point_light = true_operator.apply_forward(points)
    blurred = (blurred + point_light).relu()

    shot_noise = torch.poisson(blurred + haze) - blurred - haze
    noise = shot_gain * shot_noise + (read_variance - shot_gain * haze).relu().sqrt() * torch.randn_like(
        blurred
    )
    noise, noise_conditions = correlate_noise(sampler, noise)
    noise = noise * torch.where(sampler.draw_flag(0.3), sampler.draw_log_uniform(0.9, 1.12), 1)
    flat_error = (
        sampler.draw_flag(0.15) * sampler.draw_log_uniform(1e-3, 0.015) * torch.randn_like(blurred[:, :1])
    )
    counts = blurred + noise + flat_error * (blurred - blurred.amin((1, 2, 3), True))

    brightest_level = (blurred - point_light).amax((1, 2, 3), True)
    saturation = torch.maximum(
        counts.amax((1, 2, 3), True) * sampler.draw_log_uniform(0.01, 0.8), 1.2 * brightest_level + 100
    )
    saturation = torch.where(sampler.draw_flag(0.25), saturation, torch.inf)
    # Some exposures saturate extended structures too.
    extended_saturation = torch.lerp(mean_level, brightest_level, sampler.draw_uniform(0.3, 0.9))
    is_overexposed = sampler.draw_flag(0.06) & (extended_saturation > 1.5 * mean_level + 30)
    saturation = torch.where(is_overexposed, extended_saturation, saturation)
    is_saturated, is_missing = counts >= saturation, draw_missing_pixels(sampler, counts)
    counts = torch.where(is_missing, torch.nan, torch.minimum(counts, saturation))
    denoised = torch.stack(
        list(map(denoise_example, counts, read_variance, shot_gain, noise_conditions, strict=True))
    )
    return Examples(
        operator, torch.where(is_saturated, torch.nan, counts), denoised, read_variance, shot_gain,
        torch.cat([pool["descriptors"][indices], noise_conditions], 1),
        pool["psfs"][indices, 1].square().sum((1, 2, 3), True).sqrt(),
        int(pool["iteration_counts"][indices[0]]),
        extended + point_targets[window], (smooth((~is_missing).float(), 1) > 0.1).float(),
    )  # fmt: skip
