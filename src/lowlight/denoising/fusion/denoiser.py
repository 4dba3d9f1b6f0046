"""Fusion of a tile's estimates by a U-Net that weights each of them, pixel by pixel.

Its inputs are differences in noise sigmas, and it changes the grouped estimate by a few sigmas at most.
"""

from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Float32Array
from lowlight.denoising.fusion.estimates import PatchEstimates
from lowlight.denoising.fusion.features import compute_conditions, compute_feature_maps, compute_photon_map
from lowlight.networks.unet import load_unet
from lowlight.restoration import Tile


def fuse_estimates(estimates: PatchEstimates, tile: Tile, context: ExecutionContext) -> Float32Array:
    """Add the network's correction to the grouped estimate, in the planes of ``tile.output_slices``.

    Parameters
    ----------
    estimates : PatchEstimates
        The estimates of `tile`.
    tile : Tile
    context : ExecutionContext

    Returns
    -------
    ndarray
        The denoised counts, with the shape of ``tile.counts``.
    """
    feature_maps = compute_feature_maps(estimates, tile)
    photon_map, conditions = compute_photon_map(estimates, tile), compute_conditions(tile)
    unet = load_unet("volume" if tile.is_volume else "plane", tile.backend)
    correction, planes = tile.backend.array_namespace.zeros_like(estimates.grouped), tile.output_slices[0]
    correction[planes] = unet.predict_correction(
        feature_maps[planes], photon_map[planes], conditions, context
    )
    correction *= estimates.residual_sigma * tile.strength
    return estimates.convert_to_counts(estimates.grouped + correction)
