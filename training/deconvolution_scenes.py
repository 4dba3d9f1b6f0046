"""Sharp scenes of extended light, for training the deconvolution; `degradation` adds point sources."""

from functools import cache

import numpy as np
import scenes
from scenes import draw_log_uniform, generate_random_field
from scipy import ndimage


@cache
def load_images(path):
    """Load an .npz of images that are stored as 255 times the square root of the linear intensity."""
    with np.load(path) as arrays:
        return {name: np.square(arrays[name] / np.float32(255)) for name in arrays}


def crop_image(rng, image, shape, zoom):
    """Return a random crop of `shape` from `image` scaled laterally by `zoom`, reflected if too small."""
    source_shape = (shape[0], *(int(np.ceil(size / zoom)) + 2 for size in shape[1:]))
    pairs = list(zip(image.shape, source_shape, strict=True))
    starts = [rng.integers(max(size - length, 0) + 1) for size, length in pairs]
    crop = image[tuple(slice(start, start + n) for start, n in zip(starts, source_shape, strict=True))]
    crop = np.pad(crop, [(0, max(length - size, 0)) for size, length in pairs], "symmetric")
    if zoom != 1:
        crop = ndimage.gaussian_filter(crop, (0, *[0.45 * max(1 / zoom - 1, 0)] * 2))
        crop = np.array([ndimage.zoom(plane, zoom, order=3, mode="reflect") for plane in crop])
    return np.maximum(crop[:, : shape[1], : shape[2]], 0)


def crop_recorded_plane(rng, shape, data_directory, prefixes):
    """Return a crop of a public image whose name starts with one of `prefixes`."""
    images = load_images(data_directory / "train2d.npz")
    name = rng.choice([name for name in images if name.startswith(prefixes)])
    is_fluorescence = name.startswith("fluo")
    zoom = rng.choice([0.6, 1, 1, 1, 1.5, 2.2] if is_fluorescence else [0.5, 0.7, 1, 1, 1.3])
    crop = crop_image(rng, images[name][None], shape, zoom)
    if is_fluorescence:
        crop = np.maximum(crop - rng.uniform(0, 1) * crop.min(), 0)
        return smooth_scene(rng, crop, 0.3, 1.1)
    return crop ** rng.uniform(0.45, 1.1)


def smooth_scene(rng, scene, min_sigma, max_sigma):
    sigma = draw_log_uniform(rng, min_sigma, max_sigma)
    return ndimage.gaussian_filter(scene, (sigma * rng.uniform(0.4, 1), sigma, sigma))


def generate_cells(rng, shape):
    """Generate ellipsoids with a uniform or textured interior, and optionally a bright membrane."""
    scene, coordinates = np.zeros(shape, np.float32), np.ogrid[: shape[0], : shape[1], : shape[2]]
    z_scale, typical_radius = draw_log_uniform(rng, 1, 3.5), draw_log_uniform(rng, 5, 45)
    roughness = draw_log_uniform(rng, 0.05, 4) * generate_random_field(rng, shape, 8)
    membrane_fraction = rng.choice([0, 0, 0.5, 1])
    for _ in range(int(draw_log_uniform(rng, 1, 2 + 90 / typical_radius))):
        z, y, x = (axis - rng.uniform(0.1, 0.9) * (axis.size - 1) for axis in coordinates)
        lateral = (x + 1j * y) * np.exp(7j * rng.random())
        squared = (lateral.real * draw_log_uniform(rng, 1, 1.7)) ** 2 + lateral.imag**2
        distance = np.sqrt((squared + (z_scale * z) ** 2).astype(np.float32))
        depth = typical_radius * rng.uniform(0.6, 1.4) - distance + roughness
        body = 0.5 + 0.5 * np.tanh(depth / draw_log_uniform(rng, 0.3, 1.5))
        if rng.random() < membrane_fraction:
            body += draw_log_uniform(rng, 0.7, 12) * np.exp(-((depth / draw_log_uniform(rng, 0.6, 2.2)) ** 2))
        scene += rng.uniform(0.3, 1) * body
    texture = generate_random_field(rng, shape, draw_log_uniform(rng, 1, 6), rng.uniform(1.5, 6))
    return scene * np.exp(draw_log_uniform(rng, 0.005, 0.6) * texture)


def generate_nebula(rng, shape):
    """Generate smooth emission, optionally crossed by absorbing filaments."""
    field = generate_random_field(rng, shape, draw_log_uniform(rng, 5, 50), rng.uniform(2.5, 12))
    scene = np.exp(draw_log_uniform(rng, 0.03, 1) * field)
    if rng.random() < 0.4:
        size = draw_log_uniform(rng, 12, 70)
        distance = size * (generate_random_field(rng, shape, size, 12) - rng.normal())
        scene *= np.exp(
            -draw_log_uniform(rng, 0.3, 3) * np.exp(-((distance / draw_log_uniform(rng, 1.5, 9)) ** 2))
        )
    return scene


def generate_structures(rng, shape):
    """Generate a sum of cells, fibres and organelles with the smoothness of one random resolution."""
    generators = (
        generate_cells, generate_cells, scenes.generate_fibres, scenes.generate_fibres,
        scenes.generate_puncta, scenes.generate_organelles, scenes.generate_diffuse_background,
    )  # fmt: skip
    layers = [generators[n](rng, shape) for n in rng.choice(len(generators), rng.integers(1, 4), False)]
    scene = sum(layer / (layer.std() + 1e-9) * draw_log_uniform(rng, 0.3, 1) for layer in layers)
    return smooth_scene(rng, scene, 0.4, 1.6)


def generate_cutout(rng, shape):
    """Generate a textured object with sharp edges on a black background."""
    size = draw_log_uniform(rng, 8, 35)
    mask = np.clip(size * (generate_random_field(rng, shape, size, 5) - rng.uniform(0, 1)), 0, 1)
    return mask * (scenes.crop_photograph if rng.random() < 0.5 else scenes.generate_dead_leaves)(rng, shape)


def generate_sharp_plane(rng, shape, data_directory):
    choices = (
        (0.25, lambda: crop_recorded_plane(rng, shape, data_directory, ("fluo",))),
        (0.11, lambda: crop_recorded_plane(rng, shape, data_directory, ("photo",))),
        (0.04, lambda: crop_recorded_plane(rng, shape, data_directory, ("histo", "em"))),
        (0.09, lambda: crop_recorded_plane(rng, shape, data_directory, ("astro",))),
        (0.08, lambda: scenes.crop_photograph(rng, shape)),
        (0.03, lambda: scenes.add_stripes(rng, scenes.crop_photograph(rng, shape))),
        (0.06, lambda: scenes.generate_dead_leaves(rng, shape)),
        (0.03, lambda: generate_cutout(rng, shape)),
        (0.10, lambda: generate_structures(rng, shape)),
        (0.03, lambda: generate_cells(rng, shape)),
        (0.04, lambda: scenes.generate_specimen(rng, shape)),
        (0.07, lambda: smooth_scene(rng, scenes.generate_galaxies(rng, shape), 0.3, 1)),
        (0.07, lambda: generate_nebula(rng, shape)),
    )
    return choices[rng.choice(len(choices), p=[probability for probability, _ in choices])][1]()


def generate_sharp_volume(rng, shape, data_directory):
    choice = rng.random()
    if choice < 0.1:
        stacks = load_images(data_directory / "train3d.npz")
        name = rng.choice([name for name in stacks if "timelapse" not in name])
        scene = smooth_scene(rng, crop_image(rng, stacks[name], shape, 1), 0.6, 1.2)
        return scene - rng.uniform(0, 1) * scene.min()
    if choice < 0.25:
        return smooth_scene(rng, generate_cells(rng, shape), 0.2, 1.2)
    if choice < 0.33:
        return scenes.generate_specimen(rng, shape)
    scene = generate_structures(rng, shape)
    if rng.random() < 0.25:  # a thin specimen on a coverslip
        depth = np.arange(shape[0])[:, None, None] - rng.uniform(0.3, 0.7) * shape[0]
        return scene * np.exp(-((depth / draw_log_uniform(rng, 1, 10)) ** 4))
    return scene * generate_cells(rng, shape) if rng.random() < 0.2 else scene


def generate_sharp_scene(seed, shape, data_directory):
    """Return a float16 scene of `shape` as the root of its relative intensity."""
    rng = np.random.default_rng(seed)
    scene = (generate_sharp_plane if shape[0] == 1 else generate_sharp_volume)(rng, shape, data_directory)
    scene = np.maximum(np.nan_to_num(np.broadcast_to(scene, shape)), 0)
    return np.sqrt(scene / (scene.max() + 1e-20)).astype(np.float16)
