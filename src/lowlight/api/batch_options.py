"""The options of a batch that select its images and control its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowlight.core.stack import Stack
from lowlight.formats import read, read_all
from lowlight.formats.auxiliary import FlagSpec

EAGER_PIXEL_LIMIT = 2**22
"""Images of up to this many pixels are loaded eagerly: importing dask takes longer than restoring them."""

_EXPLICIT_AXES_SOURCE = "--axes"


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """How a batch reads and writes. What it computes is up to its plans."""

    image: int | str | None = None
    """The index or name of the one image to restore; by default every image of each file."""
    axes: str | None = None
    """One letter per dimension, in place of the file's."""
    flags: FlagSpec = None
    """As for `read`."""
    dtype: str | None = None
    """That of the restored images; float32 by default."""
    overwrite: bool = False
    skip_existing: bool = False
    """Whether to write only the outputs that do not exist."""
    has_error_extension: bool = False
    """Whether each image of a FITS output gets an ERR extension. An input's own ERR is always replaced."""
    is_lazy: bool = False
    """Whether small images are also computed with dask, as a cluster requires."""

    def __post_init__(self) -> None:
        if self.overwrite and self.skip_existing:
            raise ValueError("overwrite and skip_existing are mutually exclusive")

    def open_images(self, source: str, eager_pixel_limit: int) -> Sequence[Stack]:
        """Return the selected images of `source`, with the axes of the file; see `apply_axes`."""
        if self.image is not None:
            return [read(source, self.image, flags=self.flags, load=eager_pixel_limit)]
        stacks = read_all(source, flags=self.flags, load=eager_pixel_limit)
        return stacks if len(stacks) > 1 else [stacks[0]]

    def apply_axes(self, stack: Stack) -> Stack:
        """Return `stack` with the option `axes`, if it is set."""
        return stack if self.axes is None else relabel_axes(stack, self.axes, _EXPLICIT_AXES_SOURCE)


def relabel_axes(stack: Stack, axes: str, axes_source: str) -> Stack:
    """Return `stack` with new `axes`, and `axes_source` as their origin in the metadata."""
    return replace(stack, axes=axes, metadata=stack.metadata | {"axes_source": axes_source})


def get_explicit_axes(stack: Stack) -> str | None:
    """Return the axes of `stack` if they come from `BatchOptions.axes`, which disables the inference of Z."""
    return stack.axes if stack.metadata.get("axes_source") == _EXPLICIT_AXES_SOURCE else None
