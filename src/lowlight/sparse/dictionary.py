"""A dictionary of patches, and its serialisation."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from lowlight.core.atomic_write import write_files_atomically
from lowlight.core.provenance import Record
from lowlight.core.types import Array, Float32Array, Shape3D

DICTIONARY_FORMAT = 1
PLANE_PATCH: Shape3D = (1, 8, 8)
VOLUME_PATCH: Shape3D = (4, 4, 4)
_MAX_ATOM_COUNT = 2048  # the limit of the pursuit kernel
_MAX_FILE_BYTES = 2**20  # the largest valid dictionary takes 175 kB
# Cosines along each axis of the initial dictionary: about four atoms for each pixel of a patch.
_COSINE_COUNTS = {PLANE_PATCH: (1, 16, 16), VOLUME_PATCH: (4, 8, 8)}

type DictionarySetting = Dictionary | str | PathLike[str] | Mapping[str, object] | None
"""A dictionary, the path of a saved one, its recorded dict, or None to learn one."""


class SerialisedDictionary(TypedDict):
    """The JSON form of a `Dictionary`."""

    format: int
    patch: list[int]
    atoms: str
    """The int8 atoms in base64."""


def get_patch_shape(depth: int) -> Shape3D:
    """Return the patch shape (depth, rows, columns) for images of `depth` planes."""
    return VOLUME_PATCH if depth >= VOLUME_PATCH[0] else PLANE_PATCH


class Dictionary:
    """The atoms whose sparse linear combinations approximate the patches of an image.

    Atoms are quantised to 8 bits, which is far finer than the error of learning them, so that the record of
    every result can store them exactly.

    Parameters
    ----------
    atoms : array
        Of shape (count, 8, 8) for planes or (count, 4, 4, 4) for volumes. Scale and mean do not matter.
    """

    def __init__(self, atoms: ArrayLike):
        values = np.asarray(atoms, float)
        depth, rows, columns = (1, 1, 1, *values.shape[1:])[-3:]
        self.patch: Shape3D = (depth, rows, columns)
        if values.ndim > 4 or self.patch not in _COSINE_COUNTS or not 0 < len(values) <= _MAX_ATOM_COUNT:
            raise ValueError(
                f"atoms must be 1 to {_MAX_ATOM_COUNT} patches of 8 x 8 or 4 x 4 x 4 pixels, "
                f"but has shape {values.shape}"
            )
        values = values.reshape(len(values), -1)
        if not np.isfinite(values).all() or not np.ptp(values, axis=1).any():
            raise ValueError("atoms must be finite, and at least one atom must not be constant")
        values = values[np.ptp(values, axis=1) > 0]
        quantised = np.rint(127 * values / np.abs(values).max(axis=1, keepdims=True)).astype(np.int8)
        self._quantised_atoms = quantised[np.ptp(quantised.astype(int), axis=1) > 0]

    @classmethod
    def dct(cls, patch: Shape3D = PLANE_PATCH) -> Dictionary:
        """Return the overcomplete discrete cosine dictionary that learning starts from."""
        axis_bases = []
        for size, cosine_count in zip(patch, _COSINE_COUNTS[patch], strict=True):
            cosines = np.cos(np.pi * np.outer(np.arange(cosine_count), np.arange(size) + 0.5) / cosine_count)
            cosines[1:] -= cosines[1:].mean(axis=1, keepdims=True)
            axis_bases.append(cosines)
        atoms = reduce(np.kron, axis_bases)
        # Patches are coded with their mean subtracted, so a central impulse replaces the constant atom.
        atoms[0] = np.arange(atoms.shape[1]) == np.ravel_multi_index([size // 2 for size in patch], patch)
        return cls(atoms.reshape(-1, *patch))

    @property
    def atoms(self) -> Float32Array:
        """One atom per row, with zero mean and unit norm."""
        atoms = self._quantised_atoms - self._quantised_atoms.mean(axis=1, keepdims=True)
        return np.asarray(atoms / np.linalg.norm(atoms, axis=1, keepdims=True), np.float32)

    def __len__(self) -> int:
        return len(self._quantised_atoms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dictionary) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(self._quantised_atoms.tobytes())

    def __repr__(self) -> str:
        return f"Dictionary({len(self)} atoms of {_format_patch_shape(self.patch)})"

    def validate_depth(self, depth: int) -> None:
        """Raise ValueError if images of `depth` planes need another patch shape."""
        if self.patch != (expected_shape := get_patch_shape(depth)):
            image_kind = "a volume or movie" if expected_shape == VOLUME_PATCH else "planes"
            raise ValueError(
                f"dictionary has patches of {_format_patch_shape(self.patch)}, but this image is restored as "
                f"{image_kind}, with patches of {_format_patch_shape(expected_shape)}; "
                "omit dictionary to learn one"
            )

    def render_mosaic(self) -> Float32Array:
        """Return a mosaic of the atoms, scaled to 0 to 1, smoothest first. 3-D atoms show 2 x 2 planes."""
        atoms: Array = self.atoms.reshape(-1, *self.patch)
        roughness = sum((np.diff(atoms, axis=axis) ** 2).sum(axis=(1, 2, 3)) for axis in (1, 2, 3))
        atoms = atoms[np.argsort(roughness)]
        if self.patch == VOLUME_PATCH:
            atoms = atoms.reshape(-1, 2, 2, 4, 4).transpose(0, 1, 3, 2, 4)
        atoms = atoms.reshape(-1, 8, 8)
        row_count = math.ceil(math.sqrt(len(atoms)))
        cells = np.zeros((row_count * row_count, 9, 9), np.float32)
        cells[: len(atoms), :8, :8] = 0.5 + 0.5 * atoms / np.abs(atoms).max(axis=(1, 2), keepdims=True)
        mosaic = cells.reshape(row_count, row_count, 9, 9).transpose(0, 2, 1, 3).reshape(9 * row_count, -1)
        return np.pad(mosaic, (1, 0))

    def to_dict(self) -> SerialisedDictionary:
        """Return the form that `from_dict` accepts."""
        atoms = base64.b64encode(self._quantised_atoms.tobytes()).decode()
        return {"format": DICTIONARY_FORMAT, "patch": list(self.patch), "atoms": atoms}

    def to_json(self) -> str:
        """Return the text that `save` writes."""
        return json.dumps(self.to_dict()) + "\n"

    def save(self, path: str | PathLike[str]) -> None:
        """Write the dictionary as JSON. An existing file is replaced atomically."""
        write_files_atomically({Path(path): self.to_json().encode("ascii")})

    @classmethod
    def from_dict(cls, stored: object) -> Dictionary:
        """Return the dictionary that `to_dict` serialised."""
        if not isinstance(stored, Mapping) or not {"format", "patch", "atoms"} <= stored.keys():
            raise ValueError("a stored dictionary must be a mapping with the keys format, patch and atoms")
        if stored["format"] != DICTIONARY_FORMAT:
            raise ValueError(
                f"the dictionary has format {stored['format']!r}, but this version reads format "
                f"{DICTIONARY_FORMAT}; upgrade Lowlight"
            )
        try:
            quantised = np.frombuffer(base64.b64decode(stored["atoms"], validate=True), np.int8)
            atoms = quantised.reshape(-1, *stored["patch"])
        except (TypeError, ValueError) as error:
            raise ValueError(f"the dictionary's atoms cannot be decoded: {error}") from error
        return cls(atoms)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Dictionary:
        """Read a file that `save` wrote."""
        with Path(path).open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
        try:
            return cls.from_dict(json.loads(content))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a usable Lowlight dictionary: {error}") from error

    @classmethod
    def from_setting(cls, value: DictionarySetting) -> Dictionary | None:
        """Convert a method's `dictionary` setting: a Dictionary, a path, a recorded dict or None."""
        if value is None or isinstance(value, Dictionary):
            return value
        if isinstance(value, str | PathLike):
            return cls.load(value)
        if isinstance(value, Mapping):
            return cls.from_dict(value)
        raise ValueError(
            f"dictionary must be a Dictionary or the path of a saved one, not {type(value).__name__}"
        )

    @classmethod
    def recorded(cls, record: Record) -> list[Dictionary | None]:
        """Return each channel's dictionary, or None, from a result's ``metadata["lowlight"]``."""
        return [cls.from_setting(method.get("dictionary")) for method in record["settings"]["method"]]

    # Names that the API reference has published.
    check = validate_depth
    picture = render_mosaic
    of = from_setting


class DictionaryFile(NamedTuple):
    """The dictionary of one channel, and the path to save it to."""

    channel: int
    path: Path
    dictionary: Dictionary


def get_dictionary_paths(
    path: str | PathLike[str], dictionaries: Sequence[Dictionary | None]
) -> list[DictionaryFile]:
    """Name the file of each channel's dictionary.

    Parameters
    ----------
    path : path
        The requested file. For several channels, ``NAME.json`` gives ``NAME.0.json``, ``NAME.1.json``, ...
    dictionaries : sequence of Dictionary or None
        One entry per channel; None for a channel that has no dictionary.

    Returns
    -------
    list of DictionaryFile
        One entry per channel that has a dictionary.
    """
    path, has_channels = Path(path), len(dictionaries) > 1
    return [
        DictionaryFile(
            channel, path.with_stem(f"{path.stem}.{channel}") if has_channels else path, dictionary
        )
        for channel, dictionary in enumerate(dictionaries)
        if dictionary
    ]


def _format_patch_shape(patch_shape: Shape3D) -> str:
    return " x ".join(str(size) for size in patch_shape if size > 1)
