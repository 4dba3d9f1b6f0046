"""Noise model files: JSON, with any per-pixel maps in .npz files in the same directory."""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import cast

import numpy as np

from lowlight.core.atomic_write import write_files_atomically
from lowlight.noise.model import MODEL_FORMAT, NoiseModel, PixelMaps, validate_model_format

# A model takes a few hundred bytes per channel. This limit rejects an image file without reading it.
_MAX_JSON_BYTES = 2**24


def write_models(path: str | PathLike[str], models: Sequence[NoiseModel | None], overwrite: bool) -> None:
    """Implement `save_models`."""
    path, models = Path(path), list(models)
    if not models or not all(isinstance(model, NoiseModel | None) for model in models):
        raise ValueError("models must contain a NoiseModel or None for each channel")
    entries = [model.to_dict() if model else None for model in models]
    contents: dict[Path, bytes] = {}
    for channel, (model, entry) in enumerate(zip(models, entries, strict=True)):
        if model and model.maps and entry:
            buffer = io.BytesIO()
            np.savez(buffer, **vars(model.maps))
            maps_path = path.with_name(f"{path.stem}.maps{channel if len(models) > 1 else ''}.npz")
            content = contents[maps_path] = buffer.getvalue()
            entry["maps"] = {"file": maps_path.name, "sha256": hashlib.sha256(content).hexdigest()}
    document = (len(entries) == 1 and entries[0]) or {"format": MODEL_FORMAT, "channels": entries}
    contents[path] = f"{json.dumps(document, indent=2)}\n".encode()
    write_files_atomically(contents, overwrite)


def read_models(path: str | PathLike[str]) -> list[NoiseModel | None]:
    """Implement `load_models`."""
    path = Path(path)
    if (byte_count := path.stat().st_size) > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is too large for a noise model ({byte_count} bytes); pass the JSON file")
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
        return [_parse_model(entry, path.parent) for entry in _get_channel_entries(document)]
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entry: dict[str, object] = {}
    for key, value in pairs:
        if key in entry:
            raise ValueError(f"duplicate key {key!r}; remove one occurrence")
        entry[key] = value
    return entry


def _get_channel_entries(document: object) -> list[object]:
    """Get one entry per channel from a serialised model, list of models or fit."""
    if isinstance(document, dict) and "channels" in document:
        validate_model_format(document.get("format", MODEL_FORMAT))
        document = document["channels"]
    if document is None or document == []:
        raise ValueError("the file contains no noise model")
    entries = document if isinstance(document, list) else [document]
    return [entry["model"] if isinstance(entry, dict) and "model" in entry else entry for entry in entries]


def _parse_model(entry: object, directory: Path) -> NoiseModel | None:
    if isinstance(entry, dict) and isinstance(entry.get("maps"), dict):
        entry = entry | {"maps": _read_maps(entry["maps"], directory)}
    # `from_dict` rejects an entry that is not a mapping.
    return None if entry is None else NoiseModel.from_dict(cast(Mapping[str, object], entry))


def _read_maps(entry: Mapping[str, object], directory: Path) -> PixelMaps:
    file_name = entry.get("file")
    if not isinstance(file_name, str) or Path(file_name).name != file_name:
        raise ValueError(f"maps.file must name a file in the model's directory, not {file_name!r}")
    maps_path = directory / file_name
    if not maps_path.is_file():
        raise FileNotFoundError(f"{maps_path} is missing; maps must be in the same directory as their JSON")
    content = maps_path.read_bytes()
    if "sha256" in entry and entry["sha256"] != hashlib.sha256(content).hexdigest():
        raise ValueError(f"{file_name} fails its SHA-256 check: it is corrupt or from another calibration")
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as planes:
            return PixelMaps(**planes)
    except TypeError, EOFError, zipfile.BadZipFile:
        raise ValueError(f"{file_name} must be an .npz file with gain, offset, read_noise and hot") from None
