"""The ``psf`` command."""

from typing import Annotated

from lowlight.cli.console import Console
from lowlight.cli.options import ImageSelectionOptions, OverwriteOption
from lowlight.cli.outputs import save_figure, save_psfs
from lowlight.cli.parsing import declare_argument, declare_option, parse_integers
from lowlight.cli.psf_options import (
    AUTOMATIC_PSF,
    MEASURED_PSF_KINDS,
    BeadDiameterOption,
    PsfModelOptions,
    create_psf,
    describe_model,
    parse_model_parameters,
)
from lowlight.cli.summaries import format_settings, format_shape
from lowlight.core.registry import PSF_MODELS
lazy from lowlight.api.batch_jobs import IMAGE_OUTPUT, plan_batch
lazy from lowlight.api.batch_options import get_explicit_axes
lazy from lowlight.api.batch_psf import estimate_psf_stacks
lazy from lowlight.figures import create_psf_report

_PSF_KINDS = (*PSF_MODELS, *MEASURED_PSF_KINDS, AUTOMATIC_PSF)


def run_psf(
    kind: Annotated[str, declare_argument(f"{', '.join(PSF_MODELS)}, beads, stars or auto.", "KIND")],
    output: Annotated[str, declare_argument("A .ome.tif, .tif, .ome.zarr or .fits file.", "OUTPUT")],
    *,
    source: Annotated[
        str | None,
        declare_option(
            "The image of beads or stars, or the one to fit; for a model, an image with the optics.",
            "IMAGE",
            "--from",
        ),
    ] = None,
    shape: Annotated[
        str | None, declare_option("The PSF's shape in pixels, such as 31 or 21,65,65.", "SIZES")
    ] = None,
    report: Annotated[str | None, declare_option("Save sections of the PSF as a PNG.", "PNG")] = None,
    overwrite: OverwriteOption = False,
    bead_diameter: BeadDiameterOption = None,
    model_options: PsfModelOptions,
    selection_options: ImageSelectionOptions,
    console: Console,
) -> None:
    """Create a PSF from a model, from beads or stars, or as deconvolve does by default."""
    if kind not in _PSF_KINDS:
        raise ValueError(f"KIND must be one of {', '.join(_PSF_KINDS)}, not {kind!r}")
    if kind not in PSF_MODELS and source is None:
        raise ValueError(f"KIND {kind} requires --from IMAGE, the image to take the PSF from")
    if bead_diameter is not None and kind != "beads":
        raise ValueError(f"--bead-diameter requires KIND beads, not {kind}")
    parameters = parse_model_parameters(model_options, [kind])
    is_fitted = kind == AUTOMATIC_PSF and not parameters
    if is_fitted and shape is not None:
        raise ValueError("--shape cannot be combined with KIND auto, whose fit selects the shape")
    (job,) = plan_batch([source or kind], {IMAGE_OUTPUT: output, "report": report}, is_stacked=True)
    with console.track_input(job.source):
        image = None if source is None else selection_options.read_stack(source)
        job.prepare_outputs(overwrite, image.metadata.get("files", ()) if image else ())
        if image and is_fitted:
            psfs = estimate_psf_stacks(image, get_explicit_axes(image))
        else:
            sizes = None if shape is None else parse_integers(shape, "shape")
            psfs = [create_psf(kind, image, parameters, sizes, bead_diameter)]
        psf, settings = psfs[0], psfs[0].metadata["lowlight"]["settings"]
        console.update_result(shape=psf.data.shape, axes=psf.axes, settings=settings)
        console.print_field("psf", f"{format_shape(psf.data.shape)}, {psf.axes}")
        if not is_fitted:  # a fit is described by its notes
            is_model = settings["name"] in PSF_MODELS
            console.print_field("model", describe_model(settings) if is_model else format_settings(settings))
            console.print_warnings(*psf.metadata.get("notes", ()))
        save_psfs(console, job.outputs[IMAGE_OUTPUT], psfs, overwrite, IMAGE_OUTPUT)
        if report:
            # The first channel, or the first node of a field.
            kernel = psf.data[0] if psf.axes[0] in "CT" else psf.data
            save_figure(
                console, job.outputs["report"], create_psf_report(kernel, psf.scale, job.source), overwrite
            )
