"""Validation of the arguments `psf` and `refine_psf`, and the PSF that a record describes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lowlight.api.inputs import InputImage, get_pixels
from lowlight.api.planning import Request
from lowlight.api.psf.estimation_optics import VolumeModel
from lowlight.api.psf.metadata import model, optics_of
from lowlight.api.psf.origin import describe_psf, is_model_description
from lowlight.api.psf.preparation import PsfLike, prepare, requires_depth
from lowlight.core.types import Float32Array
from lowlight.core.validation import validate_float
from lowlight.optics.psf_field import PSFField, is_field_stack
lazy from lowlight.deconvolution.psf_fitting.profiles import KernelProfile, MoffatProfile, Stretch

type PsfSpec = PsfLike | PSFField | Sequence[PsfLike | PSFField]
"""The `psf` argument: "auto", an array, a Stack, a model's name, a field, or one of those per channel."""
type RefinementSpec = Literal["auto", False] | Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""The `refine_psf` argument: "auto", False, or the recorded PSF of each channel."""

BLIND_ORIGINS = ("point_sources", "scene")
# Fewer planes do not determine an axial width, so each is deconvolved alone.
_MIN_BLIND_PLANE_COUNT = 8
_MAX_PROFILE_FWHM = 200


@dataclass(frozen=True, eq=False)
class PsfRequest:
    """What is known about one channel's PSF before its pixels are examined."""

    record: Mapping[str, Any]
    """The ``origin`` and ``parameters`` of the PSF, and any recorded correction; empty if it is unknown."""
    psf: Float32Array | PSFField | None
    """The given or modelled PSF with no correction, YX or ZYX on the channel's grid."""
    is_volume: bool
    needs_fit: bool
    warnings: tuple[str, ...] = ()
    volume_model: VolumeModel | None = None
    plane_count: int = 1
    is_automatic: bool = False
    """Whether `psf` was "auto" and no record was given."""

    def create_psf(self, record: Mapping[str, Any]) -> Float32Array | PSFField:
        """Return the PSF that `record` describes. A fit also uses this, so its record repeats it exactly."""
        stretch = Stretch.from_dict(record["stretch"]) if "stretch" in record else None
        if record["origin"] in BLIND_ORIGINS:
            parameters = record["parameters"]
            fwhm = [validate_float(width, "fwhm", 0.01, _MAX_PROFILE_FWHM) for width in parameters["fwhm"]]
            wing_weight = validate_float(parameters["inverse_beta"], "inverse_beta", 0, 1)
            if len(fwhm) not in (2, 2 + self.is_volume):
                raise ValueError(f"fwhm {fwhm} does not have one entry per axis of the image")
            return (stretch or Stretch.from_scales(1)).create_psf(MoffatProfile(tuple(fwhm), wing_weight))
        psf = self.psf
        assert psf is not None
        if aberration := record.get("aberration"):
            if self.volume_model is None or isinstance(psf, PSFField):
                raise ValueError("an aberration requires the model of a microscope's volume")
            if "plane" in aberration:
                return self.volume_model.create_field(
                    aberration, aberration["plane"], self.plane_count, psf.shape
                )
            psf = self.volume_model.create_kernel(aberration, aberration.get("shape"))
        return stretch.create_psf(KernelProfile(psf)) if stretch and not isinstance(psf, PSFField) else psf


def split_psf_list(psf: PsfSpec) -> list[Any]:
    """Return the PSFs in `psf`, with a stored field as a `PSFField`. A list of rows is one PSF."""
    is_list = isinstance(psf, list | tuple) and bool(psf) and (
        isinstance(psf[0], str | Mapping | PSFField) or get_pixels(psf[0], "psf").ndim > 1
    )  # fmt: skip
    items: list[Any] = list(psf) if is_list and isinstance(psf, Sequence) else [psf]
    return [PSFField.from_stack(item) if is_field_stack(item) else item for item in items]


def requires_volume(psf: PsfLike | PSFField) -> bool:
    """Return whether `psf` makes an image's unnamed axis Z. "auto" does not: that axis may be time."""
    return psf.ndim == 3 if isinstance(psf, PSFField) else requires_depth(psf)


def create_psf_requests(
    request: Request, psfs: Sequence[Any], refine_psf: object, oversampling: float = 1
) -> list[PsfRequest]:
    """Validate `psfs` (from `split_psf_list`) and `refine_psf`; return one request per restored channel."""
    lattices = request.colour_filter.mosaic if request.colour_filter else None
    requests: list[PsfRequest] = []
    pairs = zip(
        request.expand_per_channel(psfs, "psf"),
        request.expand_per_channel(refine_psf, "refine_psf"),
        strict=True,
    )
    for index, (psf, refinement) in enumerate(pairs):
        is_automatic = _is_auto(refinement)
        is_record = isinstance(refinement, Mapping) and isinstance(refinement.get("parameters"), Mapping)
        if not (is_automatic or is_record or refinement is False or refinement is np.False_):
            raise ValueError(
                f"refine_psf must be 'auto', False or a result's recorded setting, not {refinement!r}"
            )
        channel = _ChannelPsfs(
            request.image, index // lattices.lattice_count if lattices else index, oversampling,
            lattices.sample_psf if lattices else np.asarray, lattices.period if lattices else 1,
            check_width=not (is_automatic or is_record),
        )  # fmt: skip
        if is_record:
            requests.append(channel.create_recorded_request(psf, refinement))
        else:
            item = channel.create_request(psf)
            needs_fit = item.psf is None or (item.needs_fit and is_automatic)
            requests.append(replace(item, needs_fit=needs_fit, is_automatic=_is_auto(psf)))
    return requests


@dataclass(frozen=True, eq=False)
class _ChannelPsfs:
    """Converts PSFs to the grid of one channel, or of one lattice of a colour mosaic."""

    image: InputImage
    channel_index: int
    oversampling: float
    sample_kernel: Callable[[Float32Array], Float32Array]
    period: int
    check_width: bool
    """Whether to warn of a PSF that is wider than the point sources, which refinement would correct."""

    def create_request(self, psf: Any, origin: str = "given") -> PsfRequest:
        image, plane_count = self.image, self.image.get_size("Z")
        if isinstance(psf, PSFField):
            return self._create_field_request(psf)
        if isinstance(psf, str):
            try:
                return self.create_request(model(psf, image), "metadata")
            except ValueError as error:
                if psf != "auto":
                    raise
                hint = f"The PSF is fitted to the image, because its optics are incomplete: {error}."
                hints = (hint,) if "na" in optics_of(image) else ()
                return PsfRequest({}, None, plane_count >= _MIN_BLIND_PLANE_COUNT, True, hints)
        kernel, warnings = prepare(
            psf, image, self.oversampling, self.channel_index, check_width=self.check_width
        )
        parameters = describe_psf(psf, self.channel_index)
        record = {"origin": origin, "parameters": parameters, "shape": list(kernel.shape)}
        volume_model = None
        # A model that was resampled to the image's pixels is not described by its parameters alone.
        is_resampled = np.shape(getattr(psf, "data", kernel))[-3:] != kernel.shape or self.oversampling != 1
        if is_model_description(parameters) and "z_step" in parameters and not is_resampled:
            volume_model = VolumeModel(parameters, self._compute_model_kernel)
        return PsfRequest(
            record,
            self.sample_kernel(kernel),
            kernel.ndim == 3,
            True,
            tuple(warnings),
            volume_model,
            plane_count,
        )

    def create_recorded_request(self, psf: Any, record: Mapping[str, Any]) -> PsfRequest:
        origin, parameters = record.get("origin"), record["parameters"]
        if not _is_auto(psf):
            request = replace(self.create_request(psf), needs_fit=False)
            if request.record["parameters"] != parameters:
                has_correction = origin not in BLIND_ORIGINS and record.keys() & {"stretch", "aberration"}
                message = "psf is not the one in the recorded refine_psf, so it is used with no correction."
                return replace(request, warnings=request.warnings + (message,) * bool(has_correction))
        elif origin in BLIND_ORIGINS:
            request = PsfRequest(record, None, self.image.get_size("Z") >= _MIN_BLIND_PLANE_COUNT, False)
        elif is_model_description(parameters):
            request = self.create_request(
                model(image=self.image, **parameters) if origin == "metadata" else parameters
            )
            if request.record["shape"] != record.get("shape"):
                raise ValueError(
                    "psf is 'auto', but the recorded model was resampled; pass the same psf again"
                )
        else:
            raise ValueError(
                f"psf is 'auto', but refine_psf records a psf of the kind {parameters.get('name')!r}, "
                "whose values are not in the record; pass the same psf again"
            )
        request = replace(request, record=record, needs_fit=False)
        try:
            request.create_psf(record)
        except (KeyError, TypeError, IndexError, ValueError) as error:
            raise ValueError(f"refine_psf is not a valid record ({error!r}): {dict(record)}") from None
        return request

    def _create_field_request(self, field: PSFField) -> PsfRequest:
        if self.oversampling != 1:
            raise ValueError(f"psf_oversampling must be 1 for a PSFField, not {self.oversampling}")
        if field.ndim == 3 and self.image.get_size("Z") == 1:
            raise ValueError(
                f"psf is a field of volumes, but the image's axes {self.image.axes} have no Z longer than 1"
            )
        parameters = describe_psf(field.kernels) | {
            "name": "field",
            "positions": [nodes.tolist() for nodes in field.positions],
        }
        if self.period > 1:
            kernels = np.array(
                [self.sample_kernel(item) for item in field.kernels.reshape(-1, *field.kernel_shape)]
            )
            *z, y, x = field.positions
            field = PSFField(
                kernels.reshape(*field.kernels.shape[: field.ndim], *kernels.shape[1:]),
                [*z, y / self.period, x / self.period],
            )
        return PsfRequest({"origin": "given", "parameters": parameters}, field, field.ndim == 3, False)

    def _compute_model_kernel(self, description: Mapping[str, Any]) -> Float32Array:
        return self.sample_kernel(np.asarray(model(**description).data))


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"
