"""The selection of each channel's PSF from the arguments, the metadata and the pixels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowlight.api.inputs import InputImage, NoiseSpec
from lowlight.api.planning import PreparedInput, Request, prepare_input
from lowlight.api.psf.estimation_messages import describe_aberration, describe_estimate, describe_stretch
from lowlight.api.psf.estimation_request import (
    PsfRequest,
    PsfSpec,
    create_psf_requests,
    requires_volume,
    split_psf_list,
)
from lowlight.api.psf.metadata import create_psf_stack, get_image_steps
from lowlight.core.diagnostics import emit_warnings, log_notes
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import Float32Array, Shape3D
from lowlight.noise.model import NoiseModel
from lowlight.optics.psf_field import PSFField
from lowlight.restoration import Tile
from lowlight.tiling.sampling import select_sample_windows
lazy from lowlight.deconvolution.psf_fitting.aberration import fit_aberrations
lazy from lowlight.deconvolution.psf_fitting.fitting import Samples, estimate_profile, refine_width
lazy from lowlight.deconvolution.psf_fitting.haze_extent import fit_haze_extent
lazy from lowlight.optics.preprocessing import trim_psf

# The record of a channel whose PSF cannot be estimated: a profile that is one pixel wide.
_IDENTITY_RECORD = {
    "origin": "scene",
    "parameters": {"name": "moffat", "fwhm": [0.1, 0.1], "inverse_beta": 0},
}
_PROFILE_MISFIT_WARNING = (
    "The fitted PSF does not fit the shape of the point sources, so they may have artifacts; "
    "pass a psf from from_stars or from_beads."
)
_MISFIT_WARNING = (
    "The PSF does not fit the image, even with its width adjusted, so the result may have rings; "
    "check its pixel size, or measure it with from_stars or from_beads."
)


@dataclass(frozen=True, eq=False)
class PsfChoice:
    """One channel's PSF."""

    psf: Float32Array | PSFField
    """YX or ZYX, on the channel's pixel grid."""
    record: Mapping[str, Any]
    """The JSON value of `refine_psf` that repeats `psf` with no fit."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def field(self) -> PSFField | None:
        return self.psf if isinstance(self.psf, PSFField) else None

    def create_kernel(self) -> Float32Array:
        """Return the trimmed kernel, or the field's mean, of shape (depth, rows, columns)."""
        return self.psf.mean_kernel if isinstance(self.psf, PSFField) else trim_psf(self.psf)


def estimate(
    image: ImageLike, initial: PsfSpec | None = None, noise: NoiseSpec = None, axes: str | None = None, *,
    mask: ImageLike | None = None,
) -> Float32Array | Stack | PSFField | list[Float32Array | PSFField]:  # fmt: skip
    """Return the PSF that `deconvolve` uses for ``psf="auto"``, or for ``psf=initial`` after refinement.

    Parameters
    ----------
    image : array or Stack
        A large image is sampled, never loaded whole.
    initial : array, Stack or str, or one per channel, optional
        A PSF that is changed only where the data clearly reject it. By default the PSF is taken from the
        optics in the metadata, else from the point sources, else from the spectrum of the scene.
    noise : NoiseModel or one per channel, optional
        Estimated if not given.
    axes : str, optional
        A letter per dimension. With no `initial`, the PSF is a volume only if an axis is ``Z``.
    mask : array, optional
        True where pixels are missing.

    Returns
    -------
    array, Stack or PSFField
        A `PSFField` if the PSF varies significantly. Otherwise a Stack for a Stack, with a description in
        ``metadata["notes"]``, and else an array. Several channels give a ``C`` axis, or a list.

    Raises
    ------
    ValueError
        If there is no `initial` and the image has too little signal to determine a PSF.

    Examples
    --------
    >>> import numpy as np, lowlight as ll
    >>> photons = np.full((128, 128), 20.0)
    >>> photons[14::25, 14::25] += 1e5
    >>> image = ll.simulate(photons, ll.NoiseModel(gain=1), psf=ll.psf.moffat(4.0), seed=0)
    >>> psf = ll.psf.estimate(image, initial=ll.psf.moffat(5.0))
    >>> bool(abs(psf.max() / ll.psf.moffat(4.0).max() - 1) < 0.1)
    True
    """
    psfs = split_psf_list("auto" if initial is None else initial)
    input_image = InputImage.from_input(image, axes, infer_depth=any(map(requires_volume, psfs)))
    request = Request.from_arguments(
        input_image, noise=noise, strength=1, keep_flux=None, mask=mask, variance=None,
        correct_defects="auto", fill_missing=False, mosaic=False, memory=None, chunks=None, progress=None,
    )  # fmt: skip
    _, choices = prepare_input_with_psfs(request, psfs, "auto")
    notes, warnings = (
        [text for item in choices for text in getattr(item, name)] for name in ("notes", "warnings")
    )
    log_notes(notes)
    emit_warnings(list(dict.fromkeys(warnings)))
    kernels = [item.psf for item in choices if not isinstance(item.psf, PSFField)]
    if isinstance(image, Stack) and len(kernels) == len(choices) and len({k.ndim for k in kernels}) == 1:
        settings = {"name": "estimate", "channels": [item.record for item in choices]}
        return create_psf_stack(kernels, get_image_steps(input_image, "ZYX"), settings, notes + warnings)
    return choices[0].psf if len(choices) == 1 else [item.psf for item in choices]


def prepare_input_with_psfs(
    request: Request, psfs: Sequence[Any], refine_psf: object, oversampling: float = 1
) -> tuple[PreparedInput, list[PsfChoice]]:
    """Validate the PSFs, run `prepare_input`, and then select each channel's PSF.

    Parameters
    ----------
    request : Request
    psfs : sequence
        The result of `split_psf_list`.
    refine_psf, oversampling
        The arguments `refine_psf` and `psf_oversampling` of `deconvolve`.

    Returns
    -------
    prepared : PreparedInput
        With the PSFs' notes and warnings, and their records as the setting ``refine_psf``.
    choices : list of PsfChoice
        One per restored channel.
    """
    requests = create_psf_requests(request, psfs, refine_psf, oversampling)
    known_kernels = [PsfChoice(item.psf, {}).create_kernel() for item in requests if item.psf is not None]
    depth_axes = "Z" if any(item.is_volume for item in requests) else ""
    prepared = prepare_input(
        request, depth_axes, known_kernels if len(known_kernels) == len(requests) else None
    )

    results = [
        _select_psf(
            item, _create_samples(prepared, index, model, item) if model and request.strength else None
        )
        for index, (item, model) in enumerate(zip(requests, prepared.models, strict=True))
    ]
    if request.strength and not any(results):
        raise ValueError(
            "psf is 'auto', but the metadata state no complete optics, and the image has neither point "
            "sources nor enough signal above its noise to determine a blur; pass a psf, or use denoise"
        )
    choices = []
    for index, (item, choice) in enumerate(zip(requests, results, strict=True)):
        if choice is None:
            message = "There is too little signal to determine a PSF, so no blur is removed; pass a psf."
            choice = PsfChoice(
                item.create_psf(_IDENTITY_RECORD),
                _IDENTITY_RECORD,
                (),
                (message,) * bool(request.strength and prepared.models[index]),
            )
        prefix = f"Channel {index}: " if len(requests) > 1 else ""
        notes, warnings = (
            tuple(prefix + text for text in texts) for texts in (choice.notes, choice.warnings)
        )
        choices.append(replace(choice, notes=notes, warnings=item.warnings + warnings))
    prepared = replace(
        prepared,
        settings={**prepared.settings, "refine_psf": [dict(item.record) for item in choices]},
        notes=(*prepared.notes, *(text for item in choices for text in item.notes)),
        warnings=(*(text for item in choices for text in item.warnings), *prepared.warnings),
    )
    return prepared, choices


def _create_samples(
    prepared: PreparedInput, channel_index: int, model: NoiseModel, request: PsfRequest
) -> Samples:
    observations, image = prepared.observations, prepared.request.image
    layout = observations.dataset.layout

    def read_tiles(shape: Shape3D, count: int) -> list[Tile]:
        prepared.request.progress(0)  # allows cancellation
        windows = select_sample_windows(observations.dataset, channel_index, shape, count)
        tiles = [observations.read_tile(window, model) for window in windows]
        return tiles if request.is_volume else [tile for tile in tiles if not tile.is_volume]

    is_sky = any(step and step.unit == "arcsec" for step in get_image_steps(image, "YX"))
    is_sky |= image.stack is not None and "fits_header" in image.stack.metadata
    return Samples(read_tiles, layout.image_count * math.prod(layout.image_shape), request.is_volume, is_sky)


def _select_psf(request: PsfRequest, samples: Samples | None) -> PsfChoice | None:
    """Return the PSF of one channel; None if it is unknown and the data do not determine it."""
    if request.record and not (request.needs_fit and samples):
        record = _add_depth_variation(request, request.record, None)
        return PsfChoice(request.create_psf(record), record)
    if samples is None:
        return None
    return _refine_psf(request, samples) if request.record else _estimate_psf(request, samples)


def _estimate_psf(request: PsfRequest, samples: Samples) -> PsfChoice | None:
    finding = estimate_profile(samples)
    if finding is None:
        return None
    assert finding.profile and finding.stretch
    record = {
        "origin": "point_sources" if finding.source_count else "scene",
        "parameters": {
            "name": "moffat",
            "fwhm": [round(width, 3) for width in finding.profile.fwhm],
            "inverse_beta": round(finding.profile.wing_weight, 4),
        },
    }
    if finding.source_count:
        record["stretch"] = finding.stretch.to_dict()
    psf = request.create_psf(record)
    return PsfChoice(
        psf,
        record,
        (describe_estimate(psf, finding.source_count),),
        (_PROFILE_MISFIT_WARNING,) * finding.is_misfit,
    )


def _refine_psf(request: PsfRequest, samples: Samples) -> PsfChoice:
    record, messages, plane = dict(request.record), [], None
    if (model := request.volume_model) and samples.test_tiles:
        assert isinstance(request.psf, np.ndarray)
        if found := fit_aberrations(samples.test_tiles, samples.spectrum, request.psf, model):
            amounts, plane = found
            record["aberration"] = model.create_aberration(amounts)
            messages.append(describe_aberration(record["aberration"], amounts))
            if shape := fit_haze_extent(samples.test_tiles[0], model.create_kernel(record["aberration"])):
                record["aberration"]["shape"] = shape
                size_text = " x ".join(map(str, shape))
                messages.append(
                    f"The image has less haze than the PSF, which was cropped to {size_text} pixels."
                )
    record = _add_depth_variation(request, record, plane)
    psf = request.create_psf(record)
    notes = [f"The PSF is the {record['parameters']['name']} model of the file's optics."] * (
        record["origin"] == "metadata"
    )
    if isinstance(psf, PSFField):
        first_plane = "" if plane is not None else ", taking the first plane to be at the coverslip"
        return PsfChoice(psf, record, (*notes, f"The PSF varies with depth{first_plane}."), tuple(messages))
    finding = refine_width(samples, psf)
    if finding.stretch:
        record["stretch"] = finding.stretch.to_dict()
        kernel, psf = psf, request.create_psf(record)
        messages.append(describe_stretch(kernel, psf, finding.source_count))
    if messages:
        messages[-1] += " Pass refine_psf=False to keep the PSF unchanged."
    return PsfChoice(psf, record, tuple(notes), (*messages, *(_MISFIT_WARNING,) * finding.is_misfit))


def _add_depth_variation(
    request: PsfRequest, record: Mapping[str, Any], plane: float | None
) -> dict[str, Any]:
    """Return `record` with a PSF per depth, if the file's optics make it vary. `plane` is that of a fit."""
    model = request.volume_model
    if not (model and request.is_automatic and model.varies_with_depth(request.plane_count)):
        return dict(record)
    aberration = record.get("aberration") or model.create_aberration(np.zeros(3))
    return {**record, "aberration": {"plane": plane or 0, **aberration}}
