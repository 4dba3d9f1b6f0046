"""Random training scenes: synthetic specimens and star fields, and crops of scikit-image's photographs.

Every generator takes a random generator and a shape (depth, rows, columns), and returns non-negative
intensities of arbitrary scale.
"""

from functools import cache

import numpy as np
from scipy import fft, ndimage
from skimage import data, transform

# hubble_deep_field and camera are excluded, because denoisers are commonly evaluated on those subjects.
PHOTOGRAPHS = (
    "astronaut", "brick", "cat", "cell", "coffee", "coins", "grass", "gravel", "immunohistochemistry",
    "microaneurysms", "moon", "page", "retina", "rocket", "stereo_motorcycle", "text",
)  # fmt: skip
# The width of a structure along Z, Y and X, relative to its lateral width.
_RELATIVE_WIDTHS = np.array([0.4, 1, 1])


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def compute_radial_frequencies(shape, z_scale):
    z, y, x = np.meshgrid(
        fft.fftfreq(shape[0]), fft.fftfreq(shape[1]), fft.rfftfreq(shape[2]), indexing="ij", sparse=True
    )
    return np.sqrt((z * z_scale) ** 2 + y**2 + x**2).astype(np.float32)


def apply_transfer_function(image, transfer_function):
    return fft.irfftn(fft.rfftn(image.astype(np.float32)) * transfer_function, image.shape)


def apply_random_blur(rng, image, min_sigma, max_sigma):
    """Filter each plane with a Gaussian whose sigma is log-uniform between the bounds."""
    sigma = draw_log_uniform(rng, min_sigma, max_sigma)
    return ndimage.gaussian_filter(image, (0, sigma, sigma))


def generate_random_field(rng, shape, feature_size, slope=8):
    """Return unit-variance Gaussian noise with features of `feature_size` pixels and a power-law tail."""
    frequencies = compute_radial_frequencies(shape, 0.5)
    transfer_function = (1 + (frequencies * 2 * np.pi * feature_size) ** 2 / slope) ** (-slope / 2)
    image = apply_transfer_function(rng.standard_normal(shape, np.float32), transfer_function)
    return (image - image.mean()) / (image.std() + 1e-12)


def rasterise_points(shape, points, weights):
    """Distribute each point's weight linearly over its nearest pixels, with periodic boundaries."""
    image, origins = np.zeros(np.prod(shape)), np.floor(points)
    for corner in np.ndindex(min(shape[0], 2), 2, 2):
        fractions = np.prod(1 - np.abs(origins + corner - points)[:, int(shape[0] == 1) :], axis=1)
        indices = np.ravel_multi_index((origins + corner).astype(int).T, shape, mode="wrap")
        image += np.bincount(indices, weights * fractions, image.size)
    return image.reshape(shape)


def draw_object_coordinates(rng, shape):
    """Return each pixel's complex coordinate in a frame with a random origin and rotation."""
    y, x = np.ogrid[: shape[1], : shape[2]]
    coordinates = x - rng.uniform(0, shape[2]) + 1j * (y - rng.uniform(0, shape[1]))
    return coordinates * np.exp(7j * rng.random())


def generate_fibres(rng, shape):
    length, density = int(draw_log_uniform(rng, 16, 500)), draw_log_uniform(rng, 300, 14000) * shape[0] ** 0.5
    fibre_count = int(density * shape[1] * shape[2] / 128**2 / length) + 1
    angles = np.cumsum(ndimage.uniform_filter1d(rng.normal(size=(fibre_count, length)), 15), 1)
    angles *= draw_log_uniform(rng, 0.005, 0.15)
    angles += rng.uniform(0, 7) + draw_log_uniform(rng, 0.1, 10) * rng.normal(size=(fibre_count, 1))
    z_steps = np.ones_like(angles) * rng.normal(0, 0.25, (fibre_count, 1))
    steps = np.stack([z_steps, np.sin(angles), np.cos(angles)], -1)
    points = rng.random((fibre_count, 1, 3)) * shape + np.cumsum(0.6 * steps, 1)
    weights = np.exp(rng.uniform(0.1, 0.9) * rng.normal(size=(fibre_count, 1)))
    weights = weights * np.exp(
        draw_log_uniform(rng, 0.3, 4) * ndimage.uniform_filter1d(rng.normal(size=angles.shape), 20)
    )
    image = rasterise_points(shape, points.reshape(-1, 3), weights.ravel())
    return ndimage.gaussian_filter(image, draw_log_uniform(rng, 0.3, 2) * _RELATIVE_WIDTHS, mode="wrap")


def generate_puncta(rng, shape):
    point_count = int(draw_log_uniform(rng, 3, 1500) * shape[0] ** 0.6 * shape[1] * shape[2] / 128**2) + 1
    weights = np.minimum(rng.pareto(draw_log_uniform(rng, 0.8, 5), point_count) + 1, 300)
    image = rasterise_points(shape, rng.random((point_count, 3)) * shape, weights)
    if rng.random() < 0.4:
        image = ndimage.gaussian_filter(image, draw_log_uniform(rng, 0.5, 3) * _RELATIVE_WIDTHS, mode="wrap")
    return image


def generate_organelles(rng, shape):
    """Return nuclei, vesicles and their membranes: textured level sets of a smooth field."""
    size = draw_log_uniform(rng, 2.5, 25)
    distance = (generate_random_field(rng, shape, size, rng.uniform(4, 10)) - rng.uniform(-0.3, 1.6)) * size
    interior = 0.5 + 0.5 * np.tanh(distance / draw_log_uniform(rng, 0.3, 2))
    contrast = draw_log_uniform(rng, 0.04, 0.6)
    texture = generate_random_field(rng, shape, draw_log_uniform(rng, 1, 8), rng.uniform(1.2, 5))
    membrane = np.exp(-((distance / draw_log_uniform(rng, 0.5, 2)) ** 2))
    membrane = membrane * draw_log_uniform(rng, 0.1, 6) * (rng.random() < 0.5)
    return (interior + membrane) * np.exp(contrast * texture)


def generate_diffuse_background(rng, shape):
    contrast = draw_log_uniform(rng, 0.15, 1.2)
    field = generate_random_field(rng, shape, draw_log_uniform(rng, 1.5, 40), rng.uniform(1, 4))
    return np.exp(contrast * field)


def generate_galaxies(rng, shape):
    image = np.zeros(shape[1:])
    for _ in range(int(draw_log_uniform(rng, 2, 50))):
        coordinates = draw_object_coordinates(rng, shape)
        size = draw_log_uniform(rng, 0.7, 4) * (rng.pareto(2) + 1)
        radius = np.hypot(coordinates.real, coordinates.imag * draw_log_uniform(rng, 1, 4)) / size
        amplitude = draw_log_uniform(rng, 0.02, 1)
        image += amplitude * np.exp(-((radius**2 + 0.05) ** draw_log_uniform(rng, 0.25, 0.9)))
    return image * np.exp(draw_log_uniform(rng, 0.02, 0.4) * generate_random_field(rng, shape, 2, 2))


def generate_dead_leaves(rng, shape):
    """Return a dead-leaves model: overlapping discs and bars, each with its own shading or stripes."""
    image = np.zeros(shape[1:])
    for size in np.sort(np.minimum(draw_log_uniform(rng, 2, 12) * (1 + rng.pareto(1.2, 40)), 150))[::-1]:
        coordinates = draw_object_coordinates(rng, shape)
        u, v = coordinates.real, coordinates.imag * draw_log_uniform(rng, 1, 8)
        edge_distance = size - (np.hypot(u, v) if rng.random() < 0.5 else np.maximum(abs(u), abs(v)))
        stripe_contrast = (rng.random() < 0.25) * rng.uniform(0, 0.5)
        stripes = stripe_contrast * np.sin(u * draw_log_uniform(rng, 0.2, 2) + (v / 60) ** 2)
        opacity = np.clip(edge_distance + 0.5, 0, 1)
        image += opacity * (rng.random() * (1 + stripes + 0.3 * np.tanh(u / size) * rng.random()) - image)
    return (image + 0.05) * np.exp(
        draw_log_uniform(rng, 0.01, 0.15) * generate_random_field(rng, shape, 3, 1)
    )


@cache
def _load_photograph(name, channel, zoom):
    image = getattr(data, name)()
    image = image[0] if isinstance(image, tuple) else image
    image = (image[..., channel] if image.ndim == 3 else image) / 255
    return transform.rescale(image, max(zoom, 150 / min(image.shape)), order=3).astype(np.float32)


def crop_photograph(rng, shape):
    image = _load_photograph(rng.choice(PHOTOGRAPHS), int(rng.integers(3)), rng.choice([1, 0.75, 0.55, 0.4]))
    y, x = (
        rng.integers(size - crop_size + 1) for size, crop_size in zip(image.shape, shape[1:], strict=True)
    )
    crop = image[None, y : y + shape[1], x : x + shape[2]]
    return np.maximum(1 - crop if rng.random() < 0.2 else crop, 0) ** draw_log_uniform(rng, 0.8, 2.2)


def add_stripes(rng, image):
    """Modulate regions of `image` with regular stripes or lattices, as in cloth, muscle or a diatom."""
    plane_shape, (y, x) = (1, *image.shape[1:]), np.ogrid[: image.shape[1], : image.shape[2]]
    for _ in range(rng.integers(1, 4)):
        pattern, frequency = 0, draw_log_uniform(rng, 0.5, 2.6)
        for angle in rng.uniform(0, 7) + np.arange(rng.choice([1, 1, 1, 2])) * rng.uniform(1, 1.6):
            amplitude = draw_log_uniform(rng, 0.3, 7)
            distortion = amplitude * generate_random_field(rng, plane_shape, draw_log_uniform(rng, 15, 50))
            pattern = pattern + np.sin(frequency * (y * np.sin(angle) + x * np.cos(angle) + distortion))
        field = generate_random_field(rng, plane_shape, draw_log_uniform(rng, 10, 40))
        mask = 0.5 + 0.5 * np.tanh(8 * (field - rng.uniform(-0.5, 0.8)))
        image = image * np.exp(draw_log_uniform(rng, 0.08, 0.6) * pattern * mask)
    return image


def apply_optics(rng, image):
    """Blur `image` by a Gaussian, a Moffat profile or a circular pupil, with some out-of-focus light."""
    z_scale = draw_log_uniform(rng, 0.3, 2.5)
    k = compute_radial_frequencies(image.shape, z_scale) * draw_log_uniform(rng, 0.6, 3)
    relative_k = np.minimum(k / 0.44, 1)
    in_focus = (
        np.exp(-2 * (np.pi * k) ** 2),
        (1 + 8 * k) * np.exp(-8 * k - 4 * k * k),
        (np.arccos(relative_k) - relative_k * np.sqrt(1 - relative_k**2)) * (2 / np.pi),
    )[rng.integers(3)]
    out_of_focus_weight = (rng.random() < 0.5) * draw_log_uniform(rng, 0.1, 3)
    out_of_focus = out_of_focus_weight * np.exp(-k * draw_log_uniform(rng, 15, 80))
    return np.maximum(apply_transfer_function(image, in_focus + out_of_focus), 0)


def generate_mixture(rng, shape, generators):
    components = [generators[n](rng, shape) for n in rng.integers(len(generators), size=rng.integers(1, 4))]
    image = sum(
        component / (component.std() + 1e-9) * draw_log_uniform(rng, 0.2, 1) for component in components
    )
    if rng.random() < 0.5:  # confine the structures to a cell
        exterior_level, steepness = draw_log_uniform(rng, 0.01, 0.3), draw_log_uniform(rng, 1, 10)
        field = generate_random_field(rng, shape, 25)
        image = image * (exterior_level + 0.5 + 0.5 * np.tanh(steepness * (field + 0.3)))
    return image


def generate_specimen(rng, shape):
    """Return a fluorescent specimen, with uneven labelling at every scale and a faint background."""
    generators = (
        generate_fibres, generate_fibres, generate_puncta, generate_organelles, generate_organelles,
        generate_diffuse_background,
    )  # fmt: skip
    image = generate_mixture(rng, shape, generators)
    if rng.random() < 0.7:
        image = image + draw_log_uniform(rng, 0.1, 2) * image.mean() * generate_diffuse_background(rng, shape)
    if rng.random() < 0.8:
        contrast = draw_log_uniform(rng, 0.1, 0.8)
        labelling = generate_random_field(rng, shape, draw_log_uniform(rng, 0.5, 6), rng.uniform(0.7, 2))
        image = image * np.exp(contrast * labelling)
    image = apply_optics(rng, add_stripes(rng, image) if rng.random() < 0.06 else image)
    gain_sigma = draw_log_uniform(rng, 0.002, 0.03) * (rng.random() < 0.4)
    return image * np.exp(gain_sigma * rng.standard_normal(shape))


def generate_plane(rng, shape):
    choice = rng.random()
    if choice < 0.5:
        return generate_specimen(rng, shape)
    if choice < 0.62:
        stars = generate_mixture(rng, shape, (generate_puncta, generate_puncta, generate_galaxies))
        return apply_optics(rng, stars) if rng.random() < 0.6 else apply_random_blur(rng, stars, 0.4, 1.5)
    image = crop_photograph(rng, shape) if choice < 0.93 else generate_dead_leaves(rng, shape)
    if rng.random() < 0.3:
        return add_stripes(rng, image)
    return apply_random_blur(rng, image, 0.6, 2.5) if rng.random() < 0.25 else image


def generate_volume(rng, shape):
    depth, *plane_shape = shape
    if rng.random() < 0.15:  # a Z step so large that the planes are nearly uncorrelated
        planes = np.concatenate([generate_specimen(rng, (1, *plane_shape)) for _ in range(depth)])
        return planes + rng.random() * generate_specimen(rng, shape)
    z_step = 2 if rng.random() < 0.3 else 1
    return generate_specimen(rng, (z_step * depth + 4, *plane_shape))[2:-2:z_step]


def generate_particles(rng, shape):
    """Return diffusing, blinking particles with a peak of 1."""
    frame_count, particle_count = shape[0], int(draw_log_uniform(rng, 2, 40))
    origins = rng.random((particle_count, 3)) * shape
    displacements = np.cumsum(rng.normal(size=(frame_count, particle_count, 3)), 0)
    tracks = origins + displacements * draw_log_uniform(rng, 0.3, 10)
    tracks[..., 0] = np.arange(frame_count)[:, None]
    intensities = np.exp(0.4 * rng.normal(size=particle_count))
    weights = intensities * (rng.random((frame_count, particle_count)) < rng.choice([0.15, 0.8, 1, 1]))
    spots = apply_random_blur(rng, rasterise_points(shape, tracks.reshape(-1, 3), weights.ravel()), 0.8, 2.5)
    return spots / (spots.max() + 1e-12)


def generate_movie(rng, shape):
    """Return a static, drifting or deforming scene, with particles and single-frame events."""
    frame_count, height, width = shape
    scene = generate_plane(rng, (1, height + 32, width + 32))[0]
    drift = np.cumsum(rng.normal(size=(frame_count, 2)) + rng.normal(size=2), 0)
    drift = drift * draw_log_uniform(rng, 0.05, 1.5) * (rng.random() < 0.45)
    coordinates = np.mgrid[16 : height + 16, 16 : width + 16][:, None] + drift.T[:, :, None, None]
    if rng.random() < 0.35:
        amplitude = draw_log_uniform(rng, 0.3, 4)
        deformation = [generate_random_field(rng, shape, draw_log_uniform(rng, 5, 20)) for _ in range(2)]
        coordinates = coordinates + amplitude * np.array(deformation)
    image = np.maximum(ndimage.map_coordinates(scene, coordinates, order=2, mode="mirror"), 0)
    image = image / (scene.max() + 1e-12)
    if rng.random() < 0.3:  # intensity fluctuations, such as those of a calcium indicator
        contrast = draw_log_uniform(rng, 0.05, 0.5)
        image *= np.exp(contrast * generate_random_field(rng, shape, draw_log_uniform(rng, 2, 15)))
    if rng.random() < 0.75:
        image += generate_particles(rng, shape) * draw_log_uniform(rng, 0.3, 12)
    for _ in range(rng.poisson(0.7)):
        frame, amplitude = rng.integers(frame_count), draw_log_uniform(rng, 0.2, 2)
        field = generate_random_field(rng, (1, height, width), draw_log_uniform(rng, 3, 15))
        image[frame] += amplitude * (field[0] > 1.8)
    flicker_sigma = draw_log_uniform(rng, 0.003, 0.05) * (rng.random() < 0.3)
    return image * np.exp(flicker_sigma * rng.normal(size=(frame_count, 1, 1)))
