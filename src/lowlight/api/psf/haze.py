"""The planning stage that replaces a large 3-D PSF by its near kernel and the far haze."""

from collections.abc import Sequence
from dataclasses import replace

from lowlight.api.planning import PreparedInput
from lowlight.deconvolution.base import Deconvolver
from lowlight.optics.psf_splitting import split_psf
from lowlight.tiling.haze import HazeSource


def split_far_haze(
    prepared: PreparedInput, methods: Sequence[Deconvolver]
) -> tuple[PreparedInput, list[Deconvolver]]:
    """Split each channel's PSF if it is large. No pixel is read.

    Parameters
    ----------
    prepared : PreparedInput
    methods : sequence of Deconvolver
        One per channel, with the whole PSF. A PSF that varies with position is not split.

    Returns
    -------
    prepared : PreparedInput
        Its tiles have no far haze, and have a background.
    methods : list of Deconvolver
        With the near kernels.
    """
    observations, layout = prepared.observations, prepared.observations.dataset.layout
    splits = [
        None if getattr(method, "psf_field", None) else split_psf(method.psf, layout.image_shape)
        for method in methods
    ]
    hazes = [HazeSource(observations.read_tile, layout, split) if split else None for split in splits]
    # The haze determines the background, so `floor` needs no sample.
    near_methods = [
        replace(method, psf=split.near, floor=method.floor or 0.0) if split else method
        for method, split in zip(methods, splits, strict=True)
    ]
    return replace(prepared, observations=replace(observations, hazes=hazes)), near_methods
