"""Axis letters: their validation, their defaults, and the inference of Z."""

from collections.abc import Sequence

CHANNEL_AXES = "CS"
_NAMED_AXES = "TZYX" + CHANNEL_AXES
# Letters for unnamed leading dimensions. Q and R come first because OME-TIFF preserves them.
UNNAMED_AXES = "QRABDEFGHIJKLMNOPUVW"


def validate_axes(axes: object, shape: tuple[int, ...]) -> str:
    """Return `axes` in upper case, after checking that it has one letter per dimension of `shape`."""
    if not isinstance(axes, str) or not (axes.isascii() and axes.isalpha()):
        raise ValueError(f"axes must be one letter per dimension, such as 'ZYX', not {axes!r}")
    letters = axes.upper()
    if len(letters) != len(shape):
        raise ValueError(f"axes {letters!r} names {len(letters)} dimensions but the image's shape is {shape}")
    if len(set(letters)) != len(letters):
        raise ValueError(f"axes {letters!r} repeats a letter; each dimension needs a distinct one")
    if "Y" not in letters or "X" not in letters:
        raise ValueError(f"axes {letters!r} must include Y and X, the image plane")
    return letters


def get_default_axes(shape: tuple[int, ...], trailing_axes: str = "YX") -> str:
    """Return the axes of an unlabelled array of `shape`.

    They are unnamed axes, then `trailing_axes`, then S if one more dimension, of length 3 or 4, comes last.
    """
    if len(shape) > len(trailing_axes) and shape[-1] in (3, 4):
        trailing_axes += "S"
    if len(shape) < len(trailing_axes):
        raise ValueError(f"image has shape {shape}, but needs at least the dimensions {trailing_axes}")
    return UNNAMED_AXES[: len(shape) - len(trailing_axes)] + trailing_axes


def find_unnamed_axis(axes: str, shape: Sequence[int]) -> str:
    """Return the last axis that is longer than 1 and is not T, Z, Y, X or a channel; "" if there is none."""
    unnamed_axes = [a for a, size in zip(axes, shape, strict=True) if size > 1 and a not in _NAMED_AXES]
    return unnamed_axes[-1] if unnamed_axes else ""


def infer_depth_axis(axes: str, shape: Sequence[int]) -> str:
    """Return `axes` with the last unnamed axis relabelled Z, for an operation that needs a volume.

    Axes that include Z, or have no unnamed axis, are returned unchanged. Callers skip this function where
    the user stated the axes.
    """
    unnamed_axis = find_unnamed_axis(axes, shape)
    return axes.replace(unnamed_axis, "Z") if unnamed_axis and "Z" not in axes else axes
