"""The result of a reader: one `ImageEntry` per image in a file."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from lowlight.core.axes import get_default_axes
from lowlight.core.metadata import Metadata
from lowlight.core.types import ArraySource
from lowlight.formats.input_file import FileError, InputFile
from lowlight.formats.units import AxisStep

type ImageRole = Literal["image", "variance", "flags", "other"]

# Y and X, and every letter that `get_default_axes` can assign to a leading dimension.
_MAX_DIMENSION_COUNT = 22


@dataclass(frozen=True)
class ImageInfo:
    """A description of one image in a file. Pass its `index` or `name` to `read` to select it."""

    index: int
    name: str
    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype
    role: ImageRole
    """``"image"``, or ``"variance"``, ``"flags"`` or ``"other"`` for the auxiliary images of FITS."""
    files: tuple[str, ...]
    levels: int
    """The number of pyramid levels."""

    def __str__(self) -> str:
        sizes = " x ".join(map(str, self.shape))
        role = "" if self.role == "image" else f" ({self.role})"
        return f"{self.index}: {f'{self.name} ' if self.name else ''}{sizes} {self.axes} {self.dtype}{role}"


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageEntry:
    """One image in a file. Only `levels`, `axes` and `files` are required."""

    levels: Sequence[ArraySource]
    """One source per pyramid level, full resolution first, in native byte order.

    A source may also have ``chunks``, the shape of the blocks that it decodes whole, and ``resident_bytes``,
    the size of the pixels that it keeps in memory.
    """
    axes: str
    """One distinct letter per dimension; see `make_axes_unique`."""
    files: tuple[InputFile, ...]
    """Every file that the image depends on. None of them can be overwritten by a result."""
    name: str = ""
    url: str = ""
    """The location of a remote image, which has no `files`."""
    steps: Mapping[str, AxisStep | None] = field(default_factory=dict)
    """The calibration by axis letter; see `units.parse_step`."""
    metadata: Metadata = field(default_factory=Metadata)
    notes: tuple[str, ...] = ()
    """Messages for the user."""
    embedded_json: str | None = None
    """The text that Lowlight embedded when it wrote the file; see `embedded_metadata`."""
    error: FileError | None = None
    """Raised if this image is selected. The file's other images may still be readable."""
    role: ImageRole = "image"
    group_key: Hashable = None
    """Equal for an image, its variance and its flags."""
    variance_exponent: int = 1
    """For the role ``"variance"``: the exponent that converts the pixels to a variance."""

    @property
    def source(self) -> ArraySource:
        """The full-resolution level."""
        return self.levels[0]

    def get_info(self, index: int) -> ImageInfo:
        files = tuple(str(file.path) for file in self.files)
        shape, dtype = tuple(self.source.shape), self.source.dtype
        return ImageInfo(index, self.name, self.axes, shape, dtype, self.role, files, len(self.levels))

    def raise_if_unreadable(self) -> None:
        if self.error:
            raise self.error


def make_axes_unique(letters: str) -> str:
    """Replace each repeated letter, and each character that is not A to Z, with an unused axis letter."""
    candidates = get_default_axes((1,) * _MAX_DIMENSION_COUNT)[:-2]
    unused_letters = (letter for letter in candidates if letter not in letters)
    return "".join(
        letter if "A" <= letter <= "Z" and letter not in letters[:index] else next(unused_letters)
        for index, letter in enumerate(letters)
    )
