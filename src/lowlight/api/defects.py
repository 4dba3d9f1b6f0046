"""The argument `correct_defects`, and the public function `detect_defects`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import numpy as np

from lowlight.api.inputs import InputImage, NoiseSpec, resolve_noise_models
from lowlight.api.mosaic import ColourFilter, find_colour_filter
from lowlight.core.dask_source import compute_array_token, create_lazy_array
from lowlight.core.slices import get_full_window, grow_block_shape
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import Array, FloatArray, PixelArray, Window
from lowlight.core.validation import expand_per_channel
from lowlight.noise.model import NoiseModel
from lowlight.noise.results import add_channel_prefix
from lowlight.tiling.defect_corrector import PlaneCorrector
from lowlight.tiling.defect_planning import create_corrector, select_channel_settings, select_defect_windows
from lowlight.tiling.defect_settings import DEFECT_BITS, DEFECT_KINDS, ChannelDefects
from lowlight.tiling.defect_source import CorrectedSource, DefectMapSource
lazy from lowlight.api.denoise import plan_denoise
lazy from lowlight.api.psf.preparation import PsfLike, prepare, requires_depth

if TYPE_CHECKING:
    import dask.array as da

type DefectSpec = str | bool | Sequence[str] | Mapping[str, Any]
"""The argument `correct_defects`: "auto", False, a list of kinds, or the recorded dict."""

# The defects of a larger image, or of a lazy one, are counted in the sample.
_MAX_COUNTED_SIZE = 2**25
_MAP_CHUNK_SIZE = 2**22
_COUNT_LABELS = {
    "hot_pixels": "hot, cold or flickering pixels",
    "cosmic_rays": "pixels of cosmic rays",
    "bad_lines": "pixels of bad rows or columns",
}


class DefectReport(TypedDict):
    """The entry ``"defects"`` of a record."""

    counts: dict[str, int]
    """For each kind that was found, the number of corrected pixels among those inspected."""
    inspected_pixel_count: int
    pixel_count: int


@dataclass(frozen=True, eq=False)
class DefectCorrection:
    """The correction of an image's defects, with every global choice fixed."""

    image: InputImage
    source: CorrectedSource
    """The corrected pixels; for a colour mosaic, those of its lattices."""
    colour_filter: ColourFilter | None
    setting: dict[str, Any]
    """The value of `correct_defects` that repeats this correction."""
    report: DefectReport
    notes: tuple[str, ...]

    def get_map(self) -> da.Array:
        """Return the `DEFECT_BITS` of each pixel as a lazy uint8 array of the image's shape."""
        from dask.tokenize import tokenize

        shape, axes = self.image.pixels.shape, self.image.axes
        y, x = axes.index("Y"), axes.index("X")
        side = math.isqrt(_MAP_CHUNK_SIZE)
        unit = [min(size, side) if dim in (y, x) else 1 for dim, size in enumerate(shape)]
        chunks = grow_block_shape(unit, shape, (x, y), _MAP_CHUNK_SIZE)
        mask_token = self.image.mask is not None and compute_array_token(self.image.mask)
        token = tokenize(compute_array_token(self.image.pixels), mask_token, axes, self.setting)
        return create_lazy_array(self.get_map_source(), chunks, f"defects-{token}")

    def get_map_source(self) -> DefectMapSource:
        """Return the map of `get_map` as an array source."""
        return DefectMapSource(self.source, self.colour_filter.mosaic if self.colour_filter else None)


@dataclass(frozen=True, eq=False)
class Defects:
    """The result of `detect_defects`."""

    bits: ClassVar[Mapping[str, int]] = DEFECT_BITS
    """The bit of each kind in `map`."""

    map: PixelArray | Stack
    """uint8 with the image's shape: a Stack for a Stack, and lazy for a lazy image."""
    counts: dict[str, int]
    """For each kind that was found, its number of pixels among the `inspected_pixel_count`."""
    inspected_pixel_count: int
    """All pixels, or those of a sample if the image is lazy."""
    notes: tuple[str, ...]
    """One line for each kind that was found."""
    setting: dict[str, Any]
    """The value of `correct_defects` that makes exactly these corrections."""

    def get_mask(self, *kinds: str) -> PixelArray:
        """Return a boolean array that is True at the pixels of any of `kinds`, which are keys of `bits`."""
        if not kinds or any(kind not in DEFECT_BITS for kind in kinds):
            raise ValueError(f"kinds must be one or more of {', '.join(DEFECT_BITS)}, not {kinds}")
        pixels = self.map.data if isinstance(self.map, Stack) else self.map
        mask: PixelArray = pixels & sum({DEFECT_BITS[kind] for kind in kinds}) != 0
        return mask


def detect_defects(
    image: ImageLike,
    axes: str | None = None,
    *,
    psf: PsfLike | None = None,
    noise: NoiseSpec = None,
    mask: ImageLike | None = None,
    correct_defects: DefectSpec = "auto",
    mosaic: bool | str = "auto",
) -> Defects:
    """Find the detector defects that `denoise` or `deconvolve` would correct, and change nothing.

    Parameters
    ----------
    image : array or Stack
        Raw pixels. The map of a dask array is lazy, and its defects are counted in a sample.
    axes : str, optional
        A letter per dimension. All planes of a channel are assumed to come from one detector.
    psf : array or Stack, optional
        The limit on sharpness, as in `deconvolve`. By default it is learned from the image, as in `denoise`.
    noise : NoiseModel or one per channel, optional
        Its gain is the amplitude of a single photon, which is no defect.
    mask : array, optional
        True where pixels are missing.
    correct_defects : "auto", list of str or dict
        The kinds to find, out of "hot_pixels", "cosmic_rays", "stripes", "fixed_pattern" and
        "scan_offset", or a recorded setting.
    mosaic : "auto", bool or str
        As in `denoise`: each colour of a mosaic is tested on its own lattice.

    Returns
    -------
    Defects
        With ``.map``, ``.get_mask(kind)``, ``.counts`` and ``.notes``.

    Examples
    --------
    >>> import numpy as np, lowlight as ll
    >>> frame = np.random.default_rng(0).poisson(20, (128, 128))
    >>> frame[40, 50] = 900
    >>> np.argwhere(ll.detect_defects(frame).get_mask("hot_pixels")).tolist()
    [[40, 50]]
    """
    input_image = InputImage.from_input(image, axes, infer_depth=psf is not None and requires_depth(psf))
    input_image = input_image.with_mask(mask)
    colour_filter = find_colour_filter(input_image, mosaic)
    models = None if noise is None else resolve_noise_models(noise, input_image.create_dataset().layout)
    psfs: list[Array] | None = None
    if psf is not None:
        psfs = [prepare(psf, input_image, 1, index)[0] for index in range(input_image.channel_count)]
    if colour_filter:
        lattices = colour_filter.mosaic
        models = models and [part for model in models for part in lattices.split_noise_model(model)]
        psfs = psfs and [
            lattices.sample_psf(kernel) for kernel in psfs for _ in range(lattices.lattice_count)
        ]
    correction = plan_defect_correction(
        input_image, correct_defects, models, psfs=psfs, colour_filter=colour_filter
    )
    if correction is None:
        raise ValueError(f"correct_defects must name at least one kind to detect, not {correct_defects!r}")
    counts, inspected_count = correction.report["counts"], correction.report["inspected_pixel_count"]
    notes = correction.notes
    bits: PixelArray
    if input_image.is_lazy:
        bits = correction.get_map()
    else:
        bits = correction.get_map_source()[get_full_window(input_image.pixels.shape)]
        if inspected_count < bits.size:
            counts, inspected_count = {kind: n for kind, n in _count_bits(bits).items() if n}, bits.size
    record = input_image.create_record("detect_defects", {"correct_defects": correction.setting})
    defect_map: PixelArray | Stack = bits
    if isinstance(image, Stack):
        defect_map = replace(
            image, data=bits, axes=input_image.axes, metadata=image.metadata | {"lowlight": record}
        )
    return Defects(defect_map, counts, inspected_count, notes, correction.setting)


def plan_defect_correction(
    image: InputImage,
    correct_defects: object,
    models: Sequence[NoiseModel | None] | None = None,
    *,
    psfs: Sequence[Array] | None = None,
    colour_filter: ColourFilter | None = None,
) -> DefectCorrection | None:
    """Validate `correct_defects`, test a bounded sample of each channel, and return the lazy correction.

    Parameters
    ----------
    image : InputImage
        The image as the user gave it, with its mask.
    correct_defects : DefectSpec
    models : sequence of NoiseModel or None, optional
        The noise models that the user gave: one per channel, or per lattice of a colour mosaic.
    psfs : sequence of ndarray, optional
        Likewise the PSFs, of shape (depth, rows, columns).
    colour_filter : ColourFilter, optional

    Returns
    -------
    DefectCorrection or None
        None if `correct_defects` names no kind.
    """
    dataset = (colour_filter.split_image(image) if colour_filter else image).create_dataset()
    channel_count = dataset.layout.channel_count
    kinds, recorded = parse_defect_spec(correct_defects, channel_count)
    if not kinds:
        return None
    sample_windows = [select_defect_windows(dataset, index) for index in range(channel_count)]
    settings = recorded or [
        select_channel_settings(
            dataset, windows, kinds, psfs[index] if psfs else None, models[index] if models else None
        )
        for index, windows in enumerate(sample_windows)
    ]
    correctors = [
        create_corrector(dataset, index, item, kinds, _denoise_plane) if item else None
        for index, item in enumerate(settings)
    ]
    source = CorrectedSource(dataset, correctors)
    is_sampled = image.is_lazy or math.prod(source.shape) > _MAX_COUNTED_SIZE
    counts, inspected_count = _count_defects(
        source,
        [w for windows in sample_windows for w in windows] if is_sampled else [get_full_window(source.shape)],
    )
    total_counts = {kind: sum(item[kind] for item in counts) for kind in DEFECT_BITS}
    report = DefectReport(
        counts={kind: count for kind, count in total_counts.items() if count},
        inspected_pixel_count=inspected_count,
        pixel_count=math.prod(source.shape),
    )
    notes = [
        add_channel_prefix(note, index, channel_count)
        for index, corrector in enumerate(correctors)
        if corrector
        for note in _describe_corrections(corrector, counts[index], inspected_count / report["pixel_count"])
    ]
    setting = {
        "kinds": [kind for kind in DEFECT_KINDS if kind in kinds],
        "channels": [item and item.to_dict() for item in settings],
    }
    return DefectCorrection(image, source, colour_filter, setting, report, tuple(notes))


def parse_defect_spec(
    value: object, channel_count: int
) -> tuple[frozenset[str], list[ChannelDefects | None] | None]:
    """Return the kinds that `correct_defects` names, and each channel's settings if it is a recorded dict."""
    if isinstance(value, bool | np.bool_) or (isinstance(value, str) and value == "auto"):
        return frozenset(DEFECT_KINDS if value else ()), None
    names = value.get("kinds") if isinstance(value, Mapping) else [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) and name in DEFECT_KINDS for name in names
    ):
        raise ValueError(
            f"correct_defects must be 'auto', False or a list out of {', '.join(DEFECT_KINDS)}, not {value!r}"
        )
    if not isinstance(value, Mapping) or "channels" not in value:
        return frozenset(names), None
    entries = expand_per_channel(value["channels"], channel_count, "correct_defects")
    return frozenset(names), [None if item is None else ChannelDefects.from_dict(item) for item in entries]


def _denoise_plane(plane: FloatArray, variance: FloatArray) -> FloatArray:
    return plan_denoise(plane, variance=variance, correct_defects=False, mosaic=False).compute()


def _count_bits(bits: Array) -> dict[str, int]:
    present_bits = np.bitwise_or.reduce(bits, axis=None)
    return {
        kind: int(present_bits & bit and np.count_nonzero(bits & bit)) for kind, bit in DEFECT_BITS.items()
    }


def _count_defects(source: CorrectedSource, windows: Sequence[Window]) -> tuple[list[dict[str, int]], int]:
    """Return each channel's count of each kind in `windows`, and the number of pixels in `windows`."""
    layout, pixel_count = source.dataset.layout, 0
    counts = [dict.fromkeys(DEFECT_BITS, 0) for _ in range(layout.channel_count)]
    for window in windows:
        for part, (_, bits) in source.iterate_blocks(window):
            pixel_count += bits.size
            for kind, count in _count_bits(bits).items():
                counts[layout.get_channel_index(part)][kind] += count
    return counts, pixel_count


def _describe_corrections(corrector: PlaneCorrector, counts: Mapping[str, int], fraction: float) -> list[str]:
    """Return one line per corrected kind. `counts` are from that `fraction` of the pixels."""
    scope = (
        ""
        if fraction == 1
        else f" in a sample of {100 * fraction:.2g} % of the image, and likewise elsewhere"
    )
    notes = [
        f"{label} replaced: {counts[kind]:,}{scope}" for kind, label in _COUNT_LABELS.items() if counts[kind]
    ]
    settings, static = corrector.settings, corrector.static
    for dim, name in enumerate(("row", "column")):
        if sigma := max(settings.stripe_sigmas[dim], static.stripe_sigmas[dim] if static else 0):
            notes.append(f"{name} stripes subtracted: sigma {sigma:.3g}")
    if static and static.pattern_sigma:
        notes.append(
            f"fixed pattern subtracted: sigma {static.pattern_sigma:.3g}, "
            f"from {settings.static_frame_count} planes"
        )
    if settings.scan_offset:
        notes.append(f"scan offset removed: odd rows shifted by {-settings.scan_offset:g} pixels along X")
    return notes
