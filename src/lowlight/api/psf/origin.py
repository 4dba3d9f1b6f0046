"""The origin and parameters of a PSF, in the form that a record holds."""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from typing import Any, TypeIs

import numpy as np

from lowlight.core.provenance import encode_json
from lowlight.core.registry import PSF_MODELS
from lowlight.core.stack import Stack
from lowlight.core.types import Array, Float32Array

PSF_OPERATION = "psf"
"""The operation in the record of a PSF that Lowlight created, which needs no preprocessing."""
PER_CHANNEL_PARAMETERS = ("emission", "excitation", "pinhole")


class ModelPsf(np.ndarray[tuple[int, ...], np.dtype[np.float32]]):
    """The array that a model returns. Its slices, its copies and the results of arithmetic have no origin."""

    description: Mapping[str, Any] | None = None
    """The name and arguments of the model."""
    checksum = ""
    """That of the values when they were computed, which detects a later change in place."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def record_parameters[**P](compute_psf: Callable[P, Float32Array]) -> Callable[P, Float32Array]:
    """Decorate a model so that its result is a `ModelPsf` with the model's name and arguments."""
    model_signature = signature(compute_psf)

    @wraps(compute_psf)
    def compute_model_psf(*args: P.args, **kwargs: P.kwargs) -> Float32Array:
        psf = compute_psf(*args, **kwargs).view(ModelPsf)
        bound = model_signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {"name": compute_psf.__name__, **bound.arguments}
        arguments |= arguments.pop("options", {})
        psf.description = {key: value for key, value in arguments.items() if value is not None}
        psf.description, psf.checksum = _copy_as_json(psf.description), _compute_checksum(psf)
        return psf

    return compute_model_psf


def is_model_description(psf: object) -> TypeIs[Mapping[str, Any]]:
    """Return whether `psf` is a result of `describe_psf` from which ``model(**psf)`` computes the PSF."""
    return isinstance(psf, Mapping) and isinstance(psf.get("name"), str) and psf["name"] in PSF_MODELS


def get_psf_settings(psf: object) -> Mapping[str, Any] | None:
    """Return the name and parameters of a PSF that Lowlight computed or measured; None for any other."""
    if isinstance(psf, Stack):
        record = psf.metadata.get("lowlight")
        return record.get("settings", {}) if record and record.get("operation") == PSF_OPERATION else None
    if isinstance(psf, ModelPsf) and psf.description and psf.checksum == _compute_checksum(psf):
        return psf.description
    return psf if is_model_description(psf) else None


def describe_psf(psf: object, channel_index: int = 0) -> dict[str, Any]:
    """Describe the origin of a PSF for a record.

    Parameters
    ----------
    psf : array, Stack or dict
    channel_index : int
        Selects the wavelengths and the pinhole, if they are lists.

    Returns
    -------
    dict
        JSON values. For a model, its ``name`` and arguments, which `model` and `prepare` accept. Otherwise a
        ``name`` ("from_stars", "from_beads", "file" or "array"), the ``shape``, and the ``sha256`` of the
        values as float32.
    """
    description = dict(get_psf_settings(psf) or {})
    for key in PER_CHANNEL_PARAMETERS:
        if isinstance(values := description.get(key), list | tuple | np.ndarray):
            description[key] = values[channel_index if len(values) > 1 else 0]
    if description.get("name") not in PSF_MODELS:
        pixels = np.asarray(psf.data if isinstance(psf, Stack) else psf)
        is_file = isinstance(psf, Stack) and bool(psf.metadata.get("files"))
        description = {"name": "file" if is_file else "array", **description}
        description |= {"shape": pixels.shape, "sha256": _compute_checksum(pixels)}
    return _copy_as_json({key: value for key, value in description.items() if value is not None})


def _copy_as_json(description: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(encode_json(description)))


def _compute_checksum(pixels: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels, "<f4").data).hexdigest()
