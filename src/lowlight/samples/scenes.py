"""Synthetic specimens and star fields, in expected photons per pixel."""

import numpy as np
from scipy.ndimage import gaussian_filter

from lowlight.core.types import Float64Array, Shape3D


def _splat_points(
    shape: tuple[int, ...], points: Float64Array, weights: float | Float64Array = 1.0
) -> Float64Array:
    """Distribute `points`, of shape (..., dimensions), over their adjacent pixels with linear weights."""
    point_weights = np.broadcast_to(weights, points.shape[:-1]).ravel()
    points = points.reshape(-1, len(shape))
    is_inside = ((points >= 0) & (points < np.array(shape) - 1)).all(axis=1)
    corners, fractions = np.divmod(points[is_inside], 1)
    scene = np.zeros(shape)
    for offset in np.ndindex(*[2] * len(shape)):
        pixel_weights = np.where(offset, fractions, 1 - fractions).prod(axis=1)
        np.add.at(scene, tuple((corners.astype(int) + offset).T), point_weights[is_inside] * pixel_weights)
    return scene


def _generate_curves(
    rng: np.random.Generator, starts: Float64Array, headings: Float64Array, step_count: int, curvature: float
) -> Float64Array:
    """Return smooth random paths in steps of half a pixel, of shape (curves, steps, dimensions)."""
    turns = gaussian_filter(
        rng.normal(0, curvature, (len(starts), step_count, starts.shape[1])), 8, axes=(1,)
    )
    directions = (headings / np.linalg.norm(headings, axis=1, keepdims=True))[:, None] + turns.cumsum(axis=1)
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    return np.asarray(starts[:, None] + directions.cumsum(axis=1) / 2)


def _generate_texture(rng: np.random.Generator, shape: tuple[int, ...], sigma: float) -> Float64Array:
    field = gaussian_filter(rng.normal(size=shape), sigma, mode="wrap")
    return np.asarray(field / field.std())


def _compute_soft_mask(radius: Float64Array, sharpness: float) -> Float64Array:
    """Return 1 where `radius` is below 1, falling smoothly to 0 above it."""
    return np.asarray(0.5 + 0.5 * np.tanh((1 - radius) * sharpness))


def generate_cells(
    rng: np.random.Generator, size: int, layout: list[tuple[float, float, float]]
) -> Float64Array:
    """Return cells with a nucleus, microtubules and mitochondria. `layout` lists (y, x, radius) / `size`."""
    shape, scene = (size, size), np.zeros((size, size))
    chromatin, cytosol = _generate_texture(rng, shape, 2.5), _generate_texture(rng, shape, 7)
    for cell in np.array(layout) * size:
        centre, radius = cell[:2], cell[2]
        y, x = np.indices(shape) - np.reshape(centre, (2, 1, 1))
        distance, angle = np.hypot(y, x), np.arctan2(y, x) + rng.uniform(0, np.pi)
        lobes = sum(0.22 / order * np.cos(order * angle + rng.uniform(0, 7)) for order in range(2, 7))
        cell_mask = _compute_soft_mask(distance / (radius * (1 + lobes)), 40)
        nuclear_radius = distance / (0.28 * radius * (1 + 0.14 * np.cos(2 * angle)))
        nucleus_mask = _compute_soft_mask(nuclear_radius, 25)

        directions = rng.normal(size=(46, 2))
        starts = centre + 0.2 * radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        headings = directions + rng.normal(0, 0.4, (46, 2))
        tubules = _generate_curves(rng, starts, headings, int(2.6 * radius), 0.035)
        offsets = rng.normal(0, 0.42 * radius, (int(radius / 2.5), 2))
        headings = offsets + rng.normal(0, 25, offsets.shape)
        mitochondria = _generate_curves(rng, centre + offsets, headings, 26, 0.12)
        cytoplasm = (
            2 + 0.4 * cytosol + 3 * np.exp(-((distance / (0.6 * radius)) ** 2))
            + gaussian_filter(_splat_points(shape, tubules, rng.uniform(6, 14, (len(tubules), 1))), 1.15)
            + gaussian_filter(_splat_points(shape, mitochondria, rng.uniform(15, 38, (len(offsets), 1))), 1.7)
        )  # fmt: skip
        nucleolus_positions = centre + rng.normal(0, 0.09 * radius, (3, 2))
        nucleoli = gaussian_filter(_splat_points(shape, nucleolus_positions, 1300), 3.5)
        nucleus = 9 + 1.3 * chromatin + 4 * nuclear_radius**4 + nucleoli
        scene += cell_mask * (1 - nucleus_mask) * cytoplasm + nucleus_mask * nucleus
    return np.maximum(scene, 0)


def generate_cell_volume(rng: np.random.Generator, shape: Shape3D, anisotropy: float) -> Float64Array:
    """Return a nuclear envelope among filaments and vesicles. A plane is `anisotropy` pixels thick."""
    centre, voxel_size = np.array(shape) / 2, np.array([anisotropy, 1, 1])
    z, y, x = (np.indices(shape) - centre.reshape(3, 1, 1, 1)) / np.reshape(shape, (3, 1, 1, 1))
    radius = np.sqrt((z / 0.27) ** 2 + (y / 0.17) ** 2 + (x / 0.21) ** 2)
    envelope = np.exp(-(((radius - 1) / 0.06) ** 2)) * (60 + 12 * _generate_texture(rng, shape, 2))

    directions = rng.normal(size=(60, 3)) * [0.12, 1, 1]
    starts = 0.2 * shape[2] * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    headings = directions + rng.normal(0, 0.3, (60, 3)) * [0.3, 1, 1]
    filaments = centre + _generate_curves(rng, starts, headings, shape[2], 0.03) / voxel_size
    vesicles = centre + rng.normal(0, [0.15, 0.25, 0.25], (150, 3)) * shape
    scene = gaussian_filter(_splat_points(shape, filaments, 420), (0.6, 0.9, 0.9))
    scene += gaussian_filter(_splat_points(shape, vesicles, rng.uniform(2e3, 7e3, 150)), (0.7, 1.4, 1.4))
    return np.asarray(scene * (1 - _compute_soft_mask(radius, 20)) + np.maximum(envelope, 0))


def generate_star_field(rng: np.random.Generator, size: int) -> Float64Array:
    """Return field stars, a cluster and a spiral galaxy, in a plane of `size` x `size` pixels."""
    shape = (size, size)
    y, x = np.indices(shape) / size - np.reshape([0.58, 0.4], (2, 1, 1))
    major_axis, minor_axis = 0.8 * x + 0.6 * y, (0.8 * y - 0.6 * x) / 0.62
    radius = np.hypot(major_axis, minor_axis) + 1e-3
    arms = (0.5 + 0.5 * np.cos(2 * np.arctan2(minor_axis, major_axis) - 5.5 * np.log(radius))) ** 3
    knots = np.exp(0.45 * _generate_texture(rng, shape, 1.8))
    galaxy = 70 * np.exp(-radius / 0.085) * (0.3 + arms * knots * np.tanh(radius / 0.05) ** 2)
    galaxy += 120 * np.exp(-radius / 0.012)

    cluster = size * (np.array([0.24, 0.76]) + 0.03 * rng.standard_t(4, (130, 2)))
    positions = np.concatenate([rng.uniform(0, size, (260, 2)), cluster])
    # Fluxes follow a power law, clipped well below the camera's full-well capacity.
    fluxes = np.minimum(110 * (1 + rng.pareto(0.9, len(positions))), 4e4)
    return np.asarray(galaxy + _splat_points(shape, positions, fluxes))
