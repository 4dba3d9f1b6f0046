"""PSFs measured from the point sources in an image."""

from collections.abc import Iterator, Sequence
from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from lowlight.api.inputs import InputImage
from lowlight.api.psf.metadata import create_psf_stack, get_image_steps, resolve_image
from lowlight.api.psf.validation import PsfShape, expand_per_axis, resolve_shape
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import Float32Array, FloatArray
from lowlight.tiling.sampling import select_sample_windows
lazy from lowlight.optics.faint_stars import detect_faint_stars, fit_faint_psf, select_faint_stars
lazy from lowlight.optics.point_sources import (
    Source,
    compute_median_fwhm,
    detect_sources,
    select_point_sources,
)
lazy from lowlight.optics.source_averaging import compute_default_psf_shape, estimate_psf, remove_bead_size

type MeasuredArrays = Float32Array | list[Float32Array]
type BeadDiameter = float | Sequence[float] | None

# The shape and number of the blocks that are searched: 4096 x 4096 of a plane, and about 250 MB of a volume.
_PLANE_SAMPLE_REQUEST = ((1, 1024, 1024), 16)
_VOLUME_SAMPLE_REQUEST = ((128, 384, 384), 4)


@overload
def from_beads(
    image: Stack,
    axes: str | None = None,
    shape: PsfShape | None = None,
    *,
    bead_diameter: BeadDiameter = None,
) -> Stack: ...
@overload
def from_beads(
    image: ArrayLike,
    axes: str | None = None,
    shape: PsfShape | None = None,
    *,
    bead_diameter: BeadDiameter = None,
) -> MeasuredArrays: ...
def from_beads(
    image: ImageLike,
    axes: str | None = None,
    shape: PsfShape | None = None,
    *,
    bead_diameter: BeadDiameter = None,
) -> Stack | MeasuredArrays:
    """Average the isolated beads in a plane or volume, centred and without background.

    Beads that are saturated, close to another, truncated by the border or of atypical width are excluded.

    Parameters
    ----------
    image : array or Stack
        A large image is sampled, never loaded whole.
    axes : str, optional
        By default three dimensions are ``ZYX``, unless a file states that the first is time or channels.
    shape : int or tuple of int, optional
        By default the PSF extends 5 FWHMs from its centre, and 10 laterally in a volume, without any margin
        that contains only noise.
    bead_diameter : float or sequence of float, optional
        The beads' own size, which is then deconvolved. It is in µm if `image` is a calibrated Stack, and
        otherwise in pixels, with one number for each axis of a volume.

    Returns
    -------
    array or Stack
        A Stack for a Stack, with the voxel size, a ``C`` axis if there are several channels, and the
        number of beads in ``metadata["notes"]``. Otherwise an array, or a list with one per channel.
    """
    return _measure_psfs(resolve_image(image, axes), "Z", shape, "bead", bead_diameter)


@overload
def from_stars(image: Stack, axes: str | None = None, shape: PsfShape | None = None) -> Stack: ...
@overload
def from_stars(
    image: ArrayLike, axes: str | None = None, shape: PsfShape | None = None
) -> MeasuredArrays: ...
def from_stars(
    image: ImageLike, axes: str | None = None, shape: PsfShape | None = None
) -> Stack | MeasuredArrays:
    """Average the isolated stars in an image, centred and without the sky background.

    Saturated and blended stars, galaxies and cosmic rays are excluded. If no isolated star is bright, a
    Moffat profile is fitted to at least three faint ones. All planes of a channel have the same PSF.
    `image`, `axes`, `shape` and the result are as for `from_beads`.
    """
    return _measure_psfs(InputImage.from_input(image, axes), "", shape, "star")


def find_sources(image: InputImage, channel_index: int, depth_axes: str = "") -> list[Source]:
    """Detect the compact sources in a bounded sample of one channel; in 3-D if it has one of `depth_axes`."""
    blocks = _read_sample_blocks(image, channel_index, depth_axes)
    return [source for block, origin in blocks for source in detect_sources(block, origin)]


def _find_faint_stars(image: InputImage, channel_index: int) -> list[Source]:
    blocks = _read_sample_blocks(image, channel_index, "")
    return select_faint_stars(
        [star for block, origin in blocks for star in detect_faint_stars(block, origin)]
    )


def _read_sample_blocks(
    image: InputImage, channel_index: int, depth_axes: str
) -> Iterator[tuple[FloatArray, list[int]]]:
    """Yield each plane or volume of the sample, with the index of its first pixel in the image."""
    dataset = image.create_dataset(depth_axes)
    is_volume = bool(dataset.layout.depth_axis)
    sample_request = _VOLUME_SAMPLE_REQUEST if is_volume else _PLANE_SAMPLE_REQUEST
    for window in select_sample_windows(dataset, channel_index, *sample_request):
        block, origin = (
            dataset.read_block(window),
            [part.start for part in dataset.layout.get_spatial_slices(window)],
        )
        yield block if is_volume else block[0], origin


def _convert_bead_diameter(
    bead_diameter: float | Sequence[float], image: InputImage, axes: str
) -> list[float]:
    """Return the diameter in pixels along each of `axes`."""
    steps = get_image_steps(image, axes)
    if all(steps) and np.size(bead_diameter) == 1:
        return [expand_per_axis(bead_diameter, "bead_diameter")[0] / step.length for step in steps if step]
    if all(steps) or (len(axes) == 3 and np.size(bead_diameter) != 3):
        raise ValueError(
            "bead_diameter must be one number in µm for a calibrated image, or else one in pixels for each "
            f"of the axes {axes}, not {bead_diameter!r}"
        )
    return expand_per_axis(bead_diameter, "bead_diameter", [len(axes)])


def _measure_psfs(
    image: InputImage,
    depth_axes: str,
    shape: PsfShape | None,
    source_type: Literal["bead", "star"],
    bead_diameter: BeadDiameter = None,
) -> Stack | MeasuredArrays:
    layout = image.create_dataset(depth_axes).layout
    channel_count, axes = layout.channel_count, layout.depth_axis + "YX"
    diameters = None if bead_diameter is None else _convert_bead_diameter(bead_diameter, image, axes)
    kernels, notes = [], []
    settings: dict[str, object] = {"name": f"from_{source_type}s"}
    source_counts = []
    for channel_index in range(channel_count):
        sources = select_point_sources(find_sources(image, channel_index, depth_axes))
        if is_faint := not sources and source_type == "star":
            sources = _find_faint_stars(image, channel_index)
        channel_text = f" in channel {channel_index}" if channel_count > 1 else ""
        if not sources:
            raise ValueError(
                f"image has no bright, isolated, unsaturated {source_type}{channel_text} "
                "to measure a psf from; check its axes, or use a model psf"
            )
        sizes = resolve_shape(shape, compute_default_psf_shape(sources))
        if is_faint:
            kernel = fit_faint_psf(sources, sizes)
        else:
            kernel = estimate_psf(sources, None if shape is None else sizes)
        fwhm = compute_median_fwhm(sources)
        fwhm_text = " x ".join(f"{width:.1f}" for width in fwhm)
        if diameters and (diameters > fwhm).any():
            raise ValueError(
                f"bead_diameter {bead_diameter} exceeds the FWHM of the beads{channel_text}, "
                f"{fwhm_text} pixels; check its unit, or use smaller beads"
            )
        kernels.append(remove_bead_size(kernel, diameters) if diameters else kernel)
        source_counts.append(len(sources))
        count_text = f"{len(sources)} {source_type}s" if len(sources) > 1 else f"1 {source_type}"
        notes.append(
            f"The PSF is the average of {count_text}{channel_text}, {fwhm_text} pixels wide at half maximum."
        )
        if is_faint:
            notes.append(f"The stars{channel_text} are faint, so the PSF is a Moffat profile fitted to them.")
    if image.stack is None:
        return kernels[0] if channel_count == 1 else kernels
    settings["source_counts"] = source_counts
    if bead_diameter is not None:
        settings["bead_diameter"] = bead_diameter
    return create_psf_stack(kernels, get_image_steps(image, "ZYX"), settings, notes)
