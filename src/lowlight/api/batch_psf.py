"""The PSFs that a deconvolution used, in a form that can be written to a file and passed back."""

from collections.abc import Mapping, Sequence

from lowlight.api.inputs import InputImage
from lowlight.api.plan import Plan
from lowlight.api.psf.estimation import estimate
from lowlight.api.psf.estimation_request import PsfSpec, create_psf_requests, split_psf_list
from lowlight.api.psf.metadata import create_psf_stack, get_image_steps
from lowlight.api.request import Request
from lowlight.core.stack import Stack
from lowlight.core.types import Float32Array
from lowlight.optics.psf_field import PSFField


def create_psf_stacks(plan: Plan, psf: PsfSpec) -> list[Stack]:
    """Rebuild the whole PSFs of `plan` from its record; `plan.psfs` may hold only their near kernels.

    Parameters
    ----------
    plan : Plan
        A deconvolution.
    psf : PsfSpec
        The argument `psf` that `plan` was created with.

    Returns
    -------
    list of Stack
        One Stack for all channels, or one per channel if any PSF varies with position. For a colour mosaic,
        there is a channel per lattice, on the pixel grid of the lattices.
    """
    settings = plan.settings
    request = Request.from_arguments(plan.image, mosaic=settings["mosaic"])
    requests = create_psf_requests(
        request, split_psf_list(psf), settings["refine_psf"], settings["psf_oversampling"]
    )
    psfs = [item.create_psf(record) for item, record in zip(requests, settings["refine_psf"], strict=True)]
    return _convert_psfs(psfs, request.channels, {"name": "estimate", "channels": settings["refine_psf"]})


def estimate_psf_stacks(image: Stack, axes: str | None = None) -> list[Stack]:
    """Return the result of `lowlight.psf.estimate` in the form of `create_psf_stacks`."""
    result = estimate(image, axes=axes)
    if isinstance(result, Stack):
        return [result]
    psfs = result if isinstance(result, list) else [result]
    return _convert_psfs(psfs, InputImage.from_input(image, axes), {"name": "estimate"})


def _convert_psfs(
    psfs: Sequence[Float32Array | PSFField], image: InputImage, settings: Mapping[str, object]
) -> list[Stack]:
    steps = get_image_steps(image, "ZYX")
    kernels = [item for item in psfs if not isinstance(item, PSFField)]
    if len(kernels) == len(psfs) and len({kernel.ndim for kernel in kernels}) == 1:
        return [create_psf_stack(kernels, steps, settings)]
    return [
        item.to_stack() if isinstance(item, PSFField) else create_psf_stack([item], steps, settings)
        for item in psfs
    ]
