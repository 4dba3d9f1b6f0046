"""The public function `deconvolve`."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast, overload

import numpy as np

from lowlight.api.deconvolution_plan import DeconvolutionPlan
from lowlight.api.defects import DefectSpec
from lowlight.api.inputs import InputImage, NoiseSpec
from lowlight.api.planning import create_plan
from lowlight.api.request import Request, SharedKeywords
from lowlight.core.diagnostics import emit_warnings, log_notes
from lowlight.core.progress import ProgressCallback
from lowlight.core.registry import DECONVOLVERS
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.validation import validate_flag, validate_float, validate_positive
from lowlight.deconvolution.migration import MIGRATION_WARNING, migrate_method
from lowlight.restoration import Method, MethodSpec, resolve_method
from lowlight.tiling.missing import compute_fill_radii
lazy from lowlight.api.psf.estimation import prepare_input_with_psfs
lazy from lowlight.api.psf.estimation_request import PsfSpec, RefinementSpec, requires_volume, split_psf_list
lazy from lowlight.api.psf.haze import split_far_haze
lazy from lowlight.deconvolution.base import Deconvolver, IterationCallback
lazy from lowlight.deconvolution.flux_restoration import FluxPreservingDeconvolver

if TYPE_CHECKING:
    import dask.array as da

__all__ = ["DeconvolutionPlan", "deconvolve", "plan_deconvolve"]


class DeconvolveKeywords(SharedKeywords, total=False):
    """The keyword-only parameters of `deconvolve`, for its overloads."""

    refine_psf: RefinementSpec
    target_fwhm: float | None
    keep_flux: float | None
    callback: IterationCallback | None


# fmt: off
@overload
def deconvolve[ImageT: (Stack, da.Array)](
    image: ImageT, psf: PsfSpec = ..., noise: NoiseSpec = ..., axes: str | None = ...,
    method: MethodSpec | Sequence[MethodSpec] = ..., strength: float = ..., iterations: int | None = ...,
    background: ImageLike = ..., psf_oversampling: float = ...,
    *, return_std: Literal[False] = ..., **keywords: Unpack[DeconvolveKeywords],
) -> ImageT: ...
@overload
def deconvolve[ImageT: (Stack, da.Array)](
    image: ImageT, psf: PsfSpec = ..., noise: NoiseSpec = ..., axes: str | None = ...,
    method: MethodSpec | Sequence[MethodSpec] = ..., strength: float = ..., iterations: int | None = ...,
    background: ImageLike = ..., psf_oversampling: float = ...,
    *, return_std: Literal[True], **keywords: Unpack[DeconvolveKeywords],
) -> tuple[ImageT, ImageT]: ...
@overload
def deconvolve(
    image: ImageLike, psf: PsfSpec = ..., noise: NoiseSpec = ..., axes: str | None = ...,
    method: MethodSpec | Sequence[MethodSpec] = ..., strength: float = ..., iterations: int | None = ...,
    background: ImageLike = ..., psf_oversampling: float = ...,
    *, return_std: bool = ..., **keywords: Unpack[DeconvolveKeywords],
) -> Any: ...
# fmt: on
def deconvolve(
    image: ImageLike,
    psf: PsfSpec = "auto",
    noise: NoiseSpec = None,
    axes: str | None = None,
    method: MethodSpec | Sequence[MethodSpec] = "auto",
    strength: float = 1.0,
    iterations: int | None = None,
    background: ImageLike = "auto",
    psf_oversampling: float = 1,
    *,
    refine_psf: RefinementSpec = "auto",
    target_fwhm: float | None = None,
    keep_flux: float | None = None,
    mask: ImageLike | None = None,
    variance: ImageLike | None = None,
    correct_defects: DefectSpec = "auto",
    fill_missing: bool | Literal["auto"] = "auto",
    mosaic: bool | str = "auto",
    device: str = "auto",
    memory: int | str | None = None,
    chunks: int | Sequence[int] | None = None,
    return_std: bool = False,
    callback: IterationCallback | None = None,
    progress: ProgressCallback | None = None,
) -> Any:
    """Remove blur and noise: fit ``psf * u + background`` with u ≥ 0, and return ``u + background``.

    Light that enters across the borders is solved for. Missing and saturated pixels are not fitted.

    Parameters
    ----------
    image : array, Stack, CCDData, NDData, image HDU, Quantity, Masked or xarray.DataArray
        NumPy gives NumPy, dask gives a lazy dask array, and a Stack gives a Stack whose
        ``metadata["lowlight"]["settings"]`` are the keywords that repeat the result with the same `psf`.
    psf : "auto", array, Stack or PSFField, or a list with one per channel
        "auto" takes the optics in the metadata, else the point sources, else a fit to the scene.
        Its centre is index ``size // 2`` and its scale is irrelevant. A 3-D PSF restores ``Z`` jointly
        with the plane; a 2-D one restores each plane alone.
    noise : NoiseModel or one per channel, optional
        Estimated once from a bounded sample if not given.
    axes : str, optional
        A letter per dimension. By default a 3-D PSF makes the last three ``ZYX``.
    method : str, dict or Deconvolver
        "auto", "richardson_lucy", "richardson_lucy_tv", "tv", "framelet", "tv_dictionary" or
        "framelet_dictionary".
    strength : float
        Scales the tuned regularisation: above 1 is smoother, below 1 is sharper and
        noisier. 0 switches the restoration off and returns the input.
    iterations : int, optional
        Replaces the tuned iteration count.
    background : "auto", number or array
        The level, in the image's units and with its offset, below which the result may not fall.
    psf_oversampling : float
        How many of the PSF's pixels span one of the image's.
    refine_psf : "auto", False or the recorded setting
        "auto" changes the PSF only where the data clearly reject it, and warns by how much.
    target_fwhm : float, optional
        The width in pixels of a point source in the result, bright or faint. Only for `method` "auto".
    keep_flux : float, optional
        Radius in pixels of the apertures whose sums are restored, together with the noise at that scale.
    mask : array, optional
        True where pixels are missing. NaN, infinite and masked pixels are missing too.
    variance : array, optional
        Each pixel's variance, in place of `noise`.
    correct_defects : "auto", False or list of str
        The detector defects to correct, out of "hot_pixels", "cosmic_rays", "stripes", "fixed_pattern" and
        "scan_offset". Each is corrected only where a test shows it; see `detect_defects`.
    fill_missing : "auto" or bool
        Whether missing pixels come back estimated, and not as NaN. "auto" fills those that the PSF ties
        to observed pixels, so that no flux is lost; wide holes stay NaN.
    mosaic : "auto", bool or str
        Whether the image is a raw colour mosaic, or its pattern, such as "RGGB". Each colour is then
        restored on its own lattice. "auto" reads the header, and else tests the pixels.
    return_std : bool
        Also return each pixel's expected RMS error, bias included, in the same type and units.
    device : {"auto", "cpu", "cuda", "cuda:N", "mps"}
        A GPU needs the extra ``gpu``. "auto" takes one for a large image, if it agrees with the CPU.
    memory : int or str, optional
        Budget for the tiles in bytes, or as a string such as "2GB".
    chunks : tuple of int, optional
        The shape of a tile, in place of the budget.
    callback : callable, optional
        Called as ``callback(iteration, nsde)`` after each iteration of each tile, perhaps from several
        threads, with NSDE = ‖uₖ − uₖ₋₁‖² / ‖uₖ‖². It cancels by raising.
    progress : callable, optional
        Called with the completed fraction while a NumPy result is computed; it cancels by raising.

    Returns
    -------
    array or Stack, or a pair of them if `return_std`
        In the input's own units, offset included. It is float32, or float64 if the offset is so large that
        float32 would round the signal away.

    Examples
    --------
    >>> import numpy as np, lowlight as ll
    >>> photons = np.full((64, 64), 10.0)
    >>> photons[30:35, 30:35] += 400
    >>> noisy = np.random.default_rng(0).poisson(photons)
    >>> bool(ll.deconvolve(noisy, np.ones((5, 5)), ll.NoiseModel(gain=1))[32, 32] > 2000)
    True
    """
    validate_flag(return_std, "return_std")
    plan = plan_deconvolve(
        image, psf, noise, axes, method, strength, iterations, background, psf_oversampling,
        refine_psf=refine_psf, target_fwhm=target_fwhm, keep_flux=keep_flux, mask=mask, variance=variance,
        correct_defects=correct_defects, fill_missing=fill_missing, mosaic=mosaic, device=device,
        memory=memory, chunks=chunks, callback=callback, progress=progress,
    )  # fmt: skip
    emit_warnings(plan.warnings)
    log_notes(plan.notes)
    return plan.get_result_with_std(progress) if return_std else plan.get_result(progress)


# fmt: off
@overload
def plan_deconvolve[ImageT: (Stack, da.Array)](
    image: ImageT, psf: PsfSpec = ..., noise: NoiseSpec = ..., axes: str | None = ...,
    method: MethodSpec | Sequence[MethodSpec] = ..., strength: float = ..., iterations: int | None = ...,
    background: ImageLike = ..., psf_oversampling: float = ...,
    **keywords: Unpack[DeconvolveKeywords],
) -> DeconvolutionPlan[ImageT]: ...
@overload
def plan_deconvolve(
    image: ImageLike, psf: PsfSpec = ..., noise: NoiseSpec = ..., axes: str | None = ...,
    method: MethodSpec | Sequence[MethodSpec] = ..., strength: float = ..., iterations: int | None = ...,
    background: ImageLike = ..., psf_oversampling: float = ...,
    **keywords: Unpack[DeconvolveKeywords],
) -> DeconvolutionPlan: ...
# fmt: on
def plan_deconvolve(
    image: ImageLike,
    psf: PsfSpec = "auto",
    noise: NoiseSpec = None,
    axes: str | None = None,
    method: MethodSpec | Sequence[MethodSpec] = "auto",
    strength: float = 1.0,
    iterations: int | None = None,
    background: ImageLike = "auto",
    psf_oversampling: float = 1,
    *,
    refine_psf: RefinementSpec = "auto",
    target_fwhm: float | None = None,
    keep_flux: float | None = None,
    mask: ImageLike | None = None,
    variance: ImageLike | None = None,
    correct_defects: DefectSpec = "auto",
    fill_missing: bool | Literal["auto"] = "auto",
    mosaic: bool | str = "auto",
    device: str = "auto",
    memory: int | str | None = None,
    chunks: int | Sequence[int] | None = None,
    callback: IterationCallback | None = None,
    progress: ProgressCallback | None = None,
) -> DeconvolutionPlan:
    """Return the plan of `deconvolve`, with the same parameters; no tile is computed yet."""
    psfs = split_psf_list(psf)
    input_image = InputImage.from_input(image, axes, infer_depth=any(map(requires_volume, psfs)))
    if callback is not None and not callable(callback):
        raise ValueError(f"callback must be a function of (iteration, nsde), not {callback!r}")
    if target_fwhm is not None:
        target_fwhm = validate_positive(target_fwhm, "target_fwhm")
    request = Request.from_arguments(
        input_image, noise=noise, strength=strength, keep_flux=keep_flux, mask=mask, variance=variance,
        correct_defects=correct_defects, fill_missing=fill_missing, mosaic=mosaic, device=device,
        memory=memory, chunks=chunks, progress=progress, background=_parse_background(background),
    )  # fmt: skip
    lattices = request.colour_filter.mosaic if request.colour_filter else None
    lattice_fwhm = target_fwhm / lattices.period if target_fwhm and lattices else target_fwhm
    method_specs = request.expand_per_channel(method, "method")
    is_migrated = any(migrate_method(item) is not item for item in method_specs)
    methods = [
        _resolve_deconvolver(migrate_method(item), iteration_count, lattice_fwhm)
        for item, iteration_count in zip(
            method_specs,
            request.expand_per_channel(iterations, "iterations"),
            strict=True,
        )
    ]
    prepared, choices = prepare_input_with_psfs(request, psfs, refine_psf, psf_oversampling)
    methods = [
        replace(item, psf=choice.create_kernel(), psf_field=choice.field)
        for item, choice in zip(methods, choices, strict=True)
    ]

    settings = {**prepared.settings, "psf_oversampling": psf_oversampling, "target_fwhm": target_fwhm}
    if isinstance(background, Real):
        settings["background"] = float(background)
    warnings = (*prepared.warnings, MIGRATION_WARNING) if is_migrated else prepared.warnings
    prepared = replace(prepared, settings=settings, warnings=warnings)

    if any(len(item.psf) > 1 for item in methods):
        prepared, methods = split_far_haze(prepared, methods)

    def get_reference_method(index: int) -> Method:
        reference = _resolve_deconvolver("auto", None, lattice_fwhm)
        return replace(reference, psf=methods[index].psf, psf_field=methods[index].psf_field)

    def finalise_method(tuned_method: Method) -> Method:
        deconvolver = replace(cast("Deconvolver", tuned_method), callback=callback)
        return (
            FluxPreservingDeconvolver(deconvolver, request.flux_radius)
            if request.flux_radius
            else deconvolver
        )

    return create_plan(
        DeconvolutionPlan, "deconvolve", prepared, methods, get_reference_method,
        fill_radii=[compute_fill_radii(item.psf) for item in methods], finalise_method=finalise_method,
    )  # fmt: skip


def _resolve_deconvolver(method: object, iterations: int | None, target_fwhm: float | None) -> Deconvolver:
    deconvolver = resolve_method(method, DECONVOLVERS)
    if not isinstance(deconvolver, Deconvolver):
        raise ValueError(
            f"method must extend lowlight.Deconvolver to receive the psf, which {type(deconvolver).__name__} "
            "does not"
        )
    if target_fwhm is not None and not hasattr(deconvolver, "target_fwhm"):
        raise ValueError(f"target_fwhm requires method 'auto', not {deconvolver.name!r}")
    overrides: dict[str, Any] = {"iterations": iterations, "target_fwhm": target_fwhm}
    return replace(deconvolver, **{name: value for name, value in overrides.items() if value is not None})


def _parse_background(background: object) -> object:
    """Return the given background as an array or Stack, or None if it is automatic."""
    if background is None or (isinstance(background, str) and background == "auto"):
        return None
    if isinstance(background, str | bool):
        raise ValueError(f"background must be 'auto', a number or an image, not {background!r}")
    if isinstance(background, Real):
        return np.full((1, 1), validate_float(background, "background"))
    return background
