"""Recognition of colour mosaics, from an image's header or from its pixels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowlight.api.inputs import InputImage
from lowlight.core.axes import UNNAMED_AXES
from lowlight.core.stack import Stack
from lowlight.core.types import ArraySource, Float64Array, FloatArray
from lowlight.core.validation import expand_per_channel
from lowlight.tiling.mosaic import LATTICE_AXIS, LatticeSource, Mosaic
from lowlight.tiling.sampling import read_samples

_PATTERN_KEYWORDS = ("BAYERPAT", "BAYER", "COLORTYP", "CFAPAT", "CFA_PAT", "CFAIMAGE", "MOSAIC")
_OFFSET_KEYWORDS = (("YBAYROFF", "BAYOFFY", "YBAYOFF"), ("XBAYROFF", "BAYOFFX", "XBAYOFF"))
# Bayer and CMYG filters repeat after 2 x 2 pixels, Quad Bayer after 4 x 4, and X-Trans after 6 x 6.
_PATTERN = re.compile(r"[RGBCMYWEI]{4}|[RGB]{16}|[RGB]{36}")
# Three windows of this shape measure a colour difference of a tenth of the noise to 8 standard errors.
_SAMPLE_SHAPE, _SAMPLE_COUNT = (1, 128, 128), 3
_MIN_SIDE = 16
_MIN_SIGNIFICANCE = 8
# In noise sigmas. Monochrome sensors with 2 x 2 shared amplifiers show weaker patterns.
_MIN_CONTRAST = 0.3
# The two greens differ by at most this fraction of the contrast between colours.
_MAX_GREEN_IMBALANCE = 0.15
# Patterns of alternate rows and of alternate columns add up with no checkerboard component.
_MIN_CHECKERBOARD_FRACTION = 0.03


@dataclass(frozen=True)
class ColourFilter:
    """A recognised colour filter array."""

    mosaic: Mosaic
    pattern: str | None
    """The colours of the repeat unit at pixel (0, 0), row by row, if they are known."""
    origin: str

    @property
    def note(self) -> str:
        name = f"{self.pattern} colour mosaic" if self.pattern else "colour mosaic"
        return (
            f"{name}, {self.origin}: its {self.mosaic.lattice_count} lattices are restored as separate "
            f"channels, with pixels {self.mosaic.period} apart; mosaic=False restores it as monochrome"
        )

    def split_image(self, image: InputImage) -> InputImage:
        """Return the lattice image of `image`, whose last axis holds the lattices as channels."""
        mosaic, axes, stack = self.mosaic, image.axes + LATTICE_AXIS, None
        source = LatticeSource(image.create_dataset().source, mosaic)
        pixels = np.broadcast_to(np.zeros((), source.dtype), source.shape)
        if image.stack:
            pairs = zip(image.axes, image.stack.scale, strict=True)
            scale = [
                step * mosaic.period if axis in "YX" and image.stack.step(axis) else step
                for axis, step in pairs
            ]
            optics = {
                key: self._repeat_per_lattice(value) if isinstance(value, list) else value
                for key, value in image.stack.metadata.get("optics", {}).items()
            }
            stack = Stack(pixels, axes, [*scale, 1], [*image.stack.units, ""], {"optics": optics})
        return replace(
            image,
            pixels=pixels,
            axes=axes,
            stack=stack,
            container=None,
            source=source,
            mask=self.split_source(image.mask),
        )

    def split_planes(self, image: InputImage) -> InputImage:
        """Return the lattice image with the lattices as independent planes, which share one noise model."""
        lattices = self.split_image(image)
        unused_axis = next(axis for axis in UNNAMED_AXES if axis not in image.axes)
        return replace(lattices, axes=image.axes + unused_axis, stack=None)

    def split_source(self, source: ArraySource | None) -> ArraySource | None:
        """Return the lattice image of an optional per-pixel argument."""
        return None if source is None else LatticeSource(source, self.mosaic)

    def expand_per_lattice(self, value: object, channel_count: int, name: str) -> list[Any]:
        """Return one value per lattice from one value, one per channel of the image, or one per lattice."""
        if isinstance(value, list | tuple) and len(value) == channel_count * self.mosaic.lattice_count:
            return list(value)
        return self._repeat_per_lattice(expand_per_channel(value, channel_count, name))

    def _repeat_per_lattice[T](self, values: Sequence[T]) -> list[T]:
        return [value for value in values for _ in range(self.mosaic.lattice_count)]


def find_colour_filter(image: InputImage, mosaic: object = "auto") -> ColourFilter | None:
    """Return the colour filter array of `image`, or None if it is monochrome or already has colour planes.

    `mosaic` is "auto", False, True for a 2 x 2 repeat unit, or a pattern such as "RGGB".
    """
    if mosaic is False:
        return None
    is_pattern = isinstance(mosaic, str) and _PATTERN.fullmatch(mosaic.upper())
    if not (mosaic is True or is_pattern or (isinstance(mosaic, str) and mosaic == "auto")):
        raise ValueError(f"mosaic must be 'auto', True, False or a pattern such as 'RGGB', not {mosaic!r}")
    stated: str | bool
    if mosaic != "auto":
        stated, origin = str(mosaic).upper() if is_pattern else True, "as given"
    elif image.get_size("C") > 1:  # demosaicing often keeps the header
        return None
    else:
        stated, origin = _read_header_pattern(image), "from the header"
    pattern = stated if isinstance(stated, str) else None
    period = math.isqrt(len(pattern)) if pattern else 2
    if LATTICE_AXIS in image.axes or min(image.get_size("Y"), image.get_size("X")) < period:
        if mosaic != "auto":
            raise ValueError(
                f"mosaic={mosaic!r} requires planes of at least {period} x {period} pixels and no axis S, "
                f"but the image has axes {image.axes} and shape {image.pixels.shape}"
            )
        return None
    if not stated:
        if not _has_bayer_pixels(image):
            return None
        origin = "recognised from the pixels"
    return ColourFilter(Mosaic(tuple(image.pixels.shape), image.axes, period), pattern, origin)


def _read_header_pattern(image: InputImage) -> str | bool:
    """Return the pattern that the metadata state, or else whether they state a mosaic."""
    metadata = image.stack.metadata if image.stack else {}
    header = {
        str(key).upper(): str(value)
        for key, value in (image.container.get_header() if image.container else {}).items()
    }
    header |= dict(re.findall(r"([A-Z_]{5,8}) *= *'?([\w.-]*)", metadata.get("fits_header") or ""))
    values = [str(metadata.get("cfa_pattern")), *(header.get(keyword, "") for keyword in _PATTERN_KEYWORDS)]
    pattern = next(
        (value for value in map(str.upper, map(str.strip, values)) if _PATTERN.fullmatch(value)), None
    )
    if pattern is None:  # MaxIm DL writes a sensor code in COLORTYP, 0 for monochrome, and BAYERPAT = 'VALID'
        code = header.get("COLORTYP", "")
        return header.get("BAYERPAT", "").upper() == "VALID" or (code.isdecimal() and int(code) > 0)
    offsets = [
        next((int(match[0]) for key in keys if (match := re.match(r"-?\d+", header.get(key, "")))), 0)
        for keys in _OFFSET_KEYWORDS
    ]
    unit = np.reshape(list(pattern), (math.isqrt(len(pattern)), -1))
    return (
        pattern
        if pattern == metadata.get("cfa_pattern")
        else "".join(np.roll(unit, np.negative(offsets), (0, 1)).flat)
    )


def _has_bayer_pixels(image: InputImage) -> bool:
    """Return whether one diagonal of the 2 x 2 unit has equal levels throughout, and the other does not."""
    if min(image.get_size("Y"), image.get_size("X")) < _MIN_SIDE:
        return False
    dataset = image.create_dataset()
    windows = dataset.layout.get_sample_windows(0, _SAMPLE_SHAPE, _SAMPLE_COUNT)
    votes = [
        vote for window in windows if (vote := _test_bayer_pattern(dataset.read_block(window)[0])) is not None
    ]
    if not votes:
        blocks = read_samples(dataset, 0, _SAMPLE_SHAPE, _SAMPLE_COUNT)
        votes = [bool(_test_bayer_pattern(block[0])) for block in blocks]
    return 2 * sum(votes) >= len(votes)


def _test_bayer_pattern(plane: FloatArray) -> bool | None:
    """Return whether `plane` shows a Bayer pattern; None if most of it is missing or constant."""
    rows, columns = (size - size % 2 for size in plane.shape)
    pixels = plane[:rows, :columns].astype(np.float64)
    # The filters [-1, 2, -1] / 4 and [1, 2, 1] / 4 isolate each Nyquist component, and cancel any gradient.
    high_y = (2 * pixels[1:-1] - pixels[:-2] - pixels[2:]) / 4
    low_y = pixels[1:-1] - high_y
    checkerboard, high_x = ((2 * part[:, 1:-1] - part[:, :-2] - part[:, 2:]) / 4 for part in (high_y, low_y))
    components = np.stack([high_y[:, 1:-1] - checkerboard, high_x, checkerboard])
    components[::2, 1::2] *= -1
    components[1:, :, 1::2] *= -1
    is_valid = np.isfinite(components[2]) & components.any(axis=0)
    if 4 * np.count_nonzero(is_valid) < is_valid.size:
        return None
    # Without outliers, and clipped at the quartiles, a grid of point sources leaves no pattern.
    lower, upper = np.quantile(components[:, is_valid], (0.25, 0.75), axis=1)[..., None, None]
    clipped = np.clip(components, lower, upper)
    is_valid &= (np.abs(components - clipped) <= 2 * (upper - lower)).all(axis=0)
    means = clipped[:, is_valid].mean(axis=1)
    clipped = np.where(is_valid, clipped, means[:, None, None])
    row_level, column_level, checkerboard_level = np.abs(means)
    contrast = 2 * (max(row_level, column_level) + checkerboard_level)
    noise_sigma = float((upper - lower)[2, 0, 0]) / 1.349 / 0.375
    error = _compute_standard_error(clipped)
    return bool(
        contrast > max(_MIN_CONTRAST * noise_sigma, 2 * _MIN_SIGNIFICANCE * error)
        and 2 * abs(row_level - column_level) < _MAX_GREEN_IMBALANCE * contrast + 6 * error
        and checkerboard_level > max(_MIN_CHECKERBOARD_FRACTION * contrast, 4 * error)
    )


def _compute_standard_error(clipped: Float64Array) -> float:
    """Return the error of the components' means. Stripes make the cells of a row or column dependent."""
    errors = [clipped.mean(axis).std(axis=1).max() / math.sqrt(clipped.shape[3 - axis]) for axis in (1, 2)]
    # Clipping at the quartiles halves the scatter but not the error, and adjacent rows share pixels.
    return 3 * float(max(errors))
