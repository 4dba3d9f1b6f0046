"""The public function `denoise`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from numpy.typing import ArrayLike

from lowlight.api.defects import DefectSpec
from lowlight.api.inputs import InputImage, NoiseSpec
from lowlight.api.plan import Plan
from lowlight.api.planning import create_plan, prepare_input
from lowlight.api.request import Request, SharedKeywords
from lowlight.core.diagnostics import emit_warnings, log_notes
from lowlight.core.progress import ProgressCallback
from lowlight.core.registry import DENOISERS
from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import Float32Array
from lowlight.core.validation import validate_flag
from lowlight.restoration import Method, MethodSpec, resolve_method
from lowlight.tiling.movie import create_movie_restoration
lazy from lowlight.denoising.callable_denoiser import CallableDenoiser
lazy from lowlight.denoising.flux_correction import FluxPreservingDenoiser

if TYPE_CHECKING:
    import dask.array as da

type DenoiserSpec = MethodSpec | Callable[[Float32Array], ArrayLike]


# fmt: off
@overload
def denoise[ImageT: (Stack, da.Array)](
    image: ImageT, noise: NoiseSpec = ..., axes: str | None = ...,
    method: DenoiserSpec | Sequence[DenoiserSpec] = ..., strength: float = ..., keep_flux: float | None = ...,
    *, return_std: Literal[False] = ..., **keywords: Unpack[SharedKeywords],
) -> ImageT: ...
@overload
def denoise[ImageT: (Stack, da.Array)](
    image: ImageT, noise: NoiseSpec = ..., axes: str | None = ...,
    method: DenoiserSpec | Sequence[DenoiserSpec] = ..., strength: float = ..., keep_flux: float | None = ...,
    *, return_std: Literal[True], **keywords: Unpack[SharedKeywords],
) -> tuple[ImageT, ImageT]: ...
@overload
def denoise(
    image: ImageLike, noise: NoiseSpec = ..., axes: str | None = ...,
    method: DenoiserSpec | Sequence[DenoiserSpec] = ..., strength: float = ..., keep_flux: float | None = ...,
    *, return_std: bool = ..., **keywords: Unpack[SharedKeywords],
) -> Any: ...
# fmt: on
def denoise(
    image: ImageLike,
    noise: NoiseSpec = None,
    axes: str | None = None,
    method: DenoiserSpec | Sequence[DenoiserSpec] = "auto",
    strength: float = 1.0,
    keep_flux: float | None = None,
    *,
    mask: ImageLike | None = None,
    variance: ImageLike | None = None,
    correct_defects: DefectSpec = "auto",
    fill_missing: bool | Literal["auto"] = False,
    mosaic: bool | str = "auto",
    device: str = "auto",
    memory: int | str | None = None,
    chunks: int | Sequence[int] | None = None,
    return_std: bool = False,
    progress: ProgressCallback | None = None,
) -> Any:
    """Remove shot noise and read noise.

    Parameters
    ----------
    image : array, Stack, CCDData, NDData, image HDU, Quantity, Masked or xarray.DataArray
        NumPy gives NumPy, dask gives a lazy dask array, and a Stack gives a Stack whose
        ``metadata["lowlight"]["settings"]`` are the keywords that repeat the result.
    noise : NoiseModel or one per channel, optional
        Estimated once from a bounded sample if not given.
    axes : str, optional
        A letter per dimension. ``Z``, or ``T`` if there is no ``Z``, is denoised jointly with the plane.
        By default leading dimensions are independent planes, and a last one of 3 or 4 is RGB.
    method : {"auto", "bm3d", "ksvd"}, dict, Method or callable
        A callable takes a float32 tile with Gaussian noise of sigma 1 and returns it denoised. The tile
        is a plane, or a volume if the image has ``Z`` or ``T``. ``{"function": f, "halo": 96}`` sets its
        halo in pixels.
    strength : float
        Multiplies the noise's sigma: above 1 smooths more, and 0 returns the input.
    keep_flux : float, optional
        Radius in pixels of the apertures whose sums are restored. Any denoiser spreads a faint
        source's flux; this restores it, together with the noise at that scale.
    mask : array, optional
        True where pixels are missing. NaN, infinite and masked pixels are missing too.
    variance : array, optional
        Each pixel's variance, in place of `noise`.
    correct_defects : "auto", False or list of str
        The detector defects to correct, out of "hot_pixels", "cosmic_rays", "stripes", "fixed_pattern" and
        "scan_offset". Each is corrected only where a test shows it; see `detect_defects`.
    fill_missing : bool
        Whether missing pixels come back estimated, and not as NaN.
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
    >>> noisy = np.random.default_rng(0).poisson(20, (128, 128))
    >>> bool(ll.denoise(noisy).std() < noisy.std() / 5)
    True
    """
    validate_flag(return_std, "return_std")
    plan = plan_denoise(
        image, noise, axes, method, strength, keep_flux,
        mask=mask, variance=variance, correct_defects=correct_defects, fill_missing=fill_missing,
        mosaic=mosaic, device=device, memory=memory, chunks=chunks, progress=progress,
    )  # fmt: skip
    emit_warnings(plan.warnings)
    log_notes(plan.notes)
    return plan.get_result_with_std(progress) if return_std else plan.get_result(progress)


# fmt: off
@overload
def plan_denoise[ImageT: (Stack, da.Array)](
    image: ImageT, noise: NoiseSpec = ..., axes: str | None = ...,
    method: DenoiserSpec | Sequence[DenoiserSpec] = ..., strength: float = ..., keep_flux: float | None = ...,
    **keywords: Unpack[SharedKeywords],
) -> Plan[ImageT]: ...
@overload
def plan_denoise(
    image: ImageLike, noise: NoiseSpec = ..., axes: str | None = ...,
    method: DenoiserSpec | Sequence[DenoiserSpec] = ..., strength: float = ..., keep_flux: float | None = ...,
    **keywords: Unpack[SharedKeywords],
) -> Plan: ...
# fmt: on
def plan_denoise(
    image: ImageLike,
    noise: NoiseSpec = None,
    axes: str | None = None,
    method: DenoiserSpec | Sequence[DenoiserSpec] = "auto",
    strength: float = 1.0,
    keep_flux: float | None = None,
    *,
    mask: ImageLike | None = None,
    variance: ImageLike | None = None,
    correct_defects: DefectSpec = "auto",
    fill_missing: bool | Literal["auto"] = False,
    mosaic: bool | str = "auto",
    device: str = "auto",
    memory: int | str | None = None,
    chunks: int | Sequence[int] | None = None,
    progress: ProgressCallback | None = None,
) -> Plan:
    """Return the plan of `denoise`, with the same parameters; no tile is computed yet."""
    request = Request.from_arguments(
        InputImage.from_input(image, axes), noise=noise, strength=strength, keep_flux=keep_flux, mask=mask,
        variance=variance, correct_defects=correct_defects, fill_missing=fill_missing,
        mosaic=mosaic, device=device, memory=memory, chunks=chunks, progress=progress,
    )  # fmt: skip
    methods = [_resolve_denoiser(item) for item in request.expand_per_channel(method, "method")]
    if request.flux_radius is not None:
        methods = [FluxPreservingDenoiser(item, request.flux_radius) for item in methods]
    prepared = prepare_input(request, "ZT")
    return create_plan(
        Plan,
        "denoise",
        prepared,
        methods,
        lambda _: _resolve_denoiser("auto"),
        finalise_restoration=create_movie_restoration,
    )


def _resolve_denoiser(method: object) -> Method:
    if isinstance(method, Mapping) and callable(method.get("function")):
        return CallableDenoiser.from_dict(method)
    is_method_class = isinstance(method, type) and issubclass(method, Method)
    if callable(method) and not is_method_class and not isinstance(method, Method):
        return CallableDenoiser(method)
    return resolve_method(method, DENOISERS)
