"""The entries of File > Open Sample > Lowlight."""

import numpy as np

from lowlight import samples
from lowlight.core.stack import Stack
from lowlight.plugin.layer_data import LayerData, create_channel_layers


def load_cells() -> list[LayerData]:
    return create_channel_layers(samples.cells(), "cells")


def load_volume() -> list[LayerData]:
    return _create_image_and_psf_layers(samples.volume(), samples.volume_psf(), "volume")


def load_stars() -> list[LayerData]:
    return _create_image_and_psf_layers(samples.stars(), samples.stars_psf(), "stars")


def load_movie() -> list[LayerData]:
    return create_channel_layers(samples.movie(), "movie")


def _create_image_and_psf_layers(image: Stack, psf: Stack, name: str) -> list[LayerData]:
    """Return the image before the hidden PSF, because napari fits its view to the first layer."""
    ((kernel, properties, layer_type),) = create_channel_layers(psf, f"{name} PSF")
    properties |= {"visible": False, "contrast_limits": (0, float(np.max(psf.data)))}
    return [*create_channel_layers(image, name), (kernel, properties, layer_type)]
