"""The ``estimate``, ``calibrate`` and ``simulate`` commands."""

import math
from pathlib import Path
from typing import Annotated

from lowlight.cli.batch import run_jobs
from lowlight.cli.console import Console
from lowlight.cli.options import (
    DetectorOptions,
    ImageSelectionOptions,
    InputOptions,
    InputsArgument,
    MaskOption,
    OutputArgument,
    OutputOptions,
    OverwriteOption,
)
from lowlight.cli.outputs import save_figure, save_image, use_scheduler
from lowlight.cli.parsing import declare_argument, declare_choice_option, declare_option, parse_numbers
from lowlight.cli.psf_options import PsfModelOptions, PsfOptions, PsfProvider
from lowlight.cli.summaries import print_header_gain, print_noise_fit, print_noise_models
from lowlight.core.axes import CHANNEL_AXES
from lowlight.core.registry import ESTIMATORS
lazy from lowlight.api.batch_jobs import IMAGE_OUTPUT, Job, is_output_directory, plan_batch
lazy from lowlight.api.batch_options import EAGER_PIXEL_LIMIT, get_explicit_axes
lazy from lowlight.api.calibrate import fit_calibration
lazy from lowlight.api.estimate import estimate_noise
lazy from lowlight.api.psf import prepare
lazy from lowlight.api.simulate import simulate
lazy from lowlight.core.stack import Stack
lazy from lowlight.core.types import Float32Array
lazy from lowlight.core.validation import expand_per_channel
lazy from lowlight.figures import create_noise_report
lazy from lowlight.formats import read
lazy from lowlight.noise.model import NoiseModel, save_models
lazy from lowlight.noise.results import NoiseFit

NoiseReportOption = Annotated[
    str | None, declare_option("Plot variance against mean as a PNG; in a batch, into a directory/.", "PNG")
]


def run_estimate(
    inputs: InputsArgument,
    *,
    method: Annotated[str, declare_choice_option("The estimator", ESTIMATORS)] = "auto",
    reference: Annotated[
        str | None, declare_option("A noise-free or averaged image of the same scene.", "FILE")
    ] = None,
    offset: Annotated[
        str | None,
        declare_option("The pixel value at zero signal, in ADU: one value, or one per channel.", "NUMBER"),
    ] = None,
    mask: MaskOption = None,
    weights: Annotated[Path | None, declare_option("Per-pixel weights, for --reference.", "FILE")] = None,
    save: Annotated[
        str | None, declare_option("Save the model for --noise; in a batch, into a directory/.", "JSON")
    ] = None,
    report: NoiseReportOption = None,
    overwrite: OverwriteOption = False,
    input_options: InputOptions,
    console: Console,
) -> None:
    """Estimate the gain, offset and read noise of images."""
    auxiliary_inputs = [reference, mask, weights]
    reference_stack, mask_stack, weights_stack = (
        None if path is None else read(path) for path in auxiliary_inputs
    )
    offsets = None if offset is None else parse_numbers(offset, "offset")
    outputs = {"save": save, "report": report}
    jobs = plan_batch(inputs, outputs, is_stacked=input_options.stack, auxiliary_inputs=auxiliary_inputs)

    def estimate_job(job: Job, stack: Stack) -> None:
        fit = estimate_noise(
            stack,
            reference_stack.data if reference_stack else None,
            method=method,
            mask=mask_stack,
            weights=weights_stack,
            offset=offsets[0] if offsets and len(offsets) == 1 else offsets,
        )
        _output_noise_fit(console, job, fit, stack, overwrite)

    run_jobs(console, jobs, input_options, estimate_job, overwrite, eager_pixel_limit=EAGER_PIXEL_LIMIT)


def run_calibrate(
    output: Annotated[
        str,
        declare_argument("The model, as .json. Per-pixel maps are saved in the same directory.", "OUTPUT"),
    ],
    *,
    darks: Annotated[str, declare_option("Dark frames: a file, directory or quoted pattern.", "FRAMES")],
    flats: Annotated[
        list[str], declare_option("Flat frames at constant illumination. Repeat it for each level.", "FRAMES")
    ],
    report: NoiseReportOption = None,
    overwrite: OverwriteOption = False,
    selection_options: ImageSelectionOptions,
    console: Console,
) -> None:
    """Calibrate a detector from dark and flat frames.

    With enough frames, the offset, gain and read noise are fitted per pixel.
    """
    if not (output.lower().endswith(".json") or is_output_directory(output)):
        raise ValueError(f"OUTPUT must end in .json: got {output}")
    (job,) = plan_batch([darks], {"save": output, "report": report}, is_stacked=True, auxiliary_inputs=flats)
    with console.track_input(darks):
        job.prepare_outputs(overwrite)
        dark_stack = selection_options.read_stack(darks)
        flat_stacks = [selection_options.read_stack(source) for source in flats]
        with console.track_progress("reading frames") as progress:
            fit = fit_calibration(dark_stack, flat_stacks, progress=progress)
        _output_noise_fit(console, job, fit, flat_stacks[0], overwrite)


def _output_noise_fit(console: Console, job: Job, fit: NoiseFit, stack: Stack, overwrite: bool) -> None:
    """Print `fit`, and save the model and report that `job` requests."""
    print_noise_fit(console, fit)
    print_header_gain(console, stack)
    if "save" in job.outputs:
        save_models(job.outputs["save"], fit.models, overwrite)
        console.report_output("model", job.outputs["save"])
    if "report" in job.outputs:
        figure = create_noise_report(fit, Path(job.source).name, stack.metadata.get("channel_names"))
        save_figure(console, job.outputs["report"], figure, overwrite)


def run_simulate(
    inputs: InputsArgument,
    output: OutputArgument,
    *,
    peak: Annotated[
        float | None, declare_option("Scale the brightest pixel to this many photoelectrons.", "NUMBER")
    ] = None,
    seed: Annotated[int, declare_option("The random seed; 0 by default.", "NUMBER")] = 0,
    quantise: Annotated[bool, declare_option("Round to integer ADU, as an ADC does.", None, "--quantise")] = (
        False
    ),
    detector_options: DetectorOptions,
    psf_options: PsfOptions,
    model_options: PsfModelOptions,
    input_options: InputOptions,
    output_options: OutputOptions,
    console: Console,
) -> None:
    """Simulate a detector's image of a noise-free input.

    The input's values are expected photoelectrons. With no detector options, the output is photon counts.
    """
    noise_models = detector_options.build_noise_models() or [NoiseModel(1)]
    psf_provider = PsfProvider(psf_options, model_options)
    jobs = plan_batch(
        inputs,
        {IMAGE_OUTPUT: output},
        is_stacked=input_options.stack,
        image_suffix=output_options.format,
        auxiliary_inputs=[detector_options.noise, *psf_options.input_paths],
    )

    def simulate_job(job: Job, stack: Stack) -> None:
        stack, psfs = psf_provider.resolve_psfs(console, stack)
        kernels = _prepare_kernels(console, stack, psfs) if psfs else None
        result = simulate(
            stack, noise_models, kernels, peak, seed, axes=get_explicit_axes(stack), quantise=quantise
        )
        assert isinstance(result, Stack)
        console.update_result(settings=result.metadata["lowlight"]["settings"])
        print_noise_models(console, noise_models, "simulated")
        save_image(console, job.outputs[IMAGE_OUTPUT], result, output_options.dtype, output_options.overwrite)

    with use_scheduler(console, output_options.scheduler):
        run_jobs(
            console, jobs, input_options, simulate_job, output_options.overwrite, output_options.skip_existing
        )


def _prepare_kernels(console: Console, stack: Stack, psfs: list[Stack | str]) -> list[Float32Array]:
    """Return one kernel per channel of `stack`, and print the preprocessing notes."""
    sizes = dict(zip(stack.axes, stack.data.shape, strict=True))
    channel_count = math.prod(sizes.get(axis, 1) for axis in CHANNEL_AXES)
    kernels = []
    for channel, psf in enumerate(expand_per_channel(psfs, channel_count, "psf")):
        kernel, notes = prepare(psf, stack, channel=channel)
        kernels.append(kernel)
        console.print_warnings(*notes)
    return kernels
