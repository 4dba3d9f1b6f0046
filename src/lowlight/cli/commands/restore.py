"""The ``denoise`` and ``deconvolve`` commands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal

from lowlight.cli.batch import track_jobs
from lowlight.cli.console import Console
from lowlight.cli.options import DetectorOptions, InputOptions, InputsArgument, OutputArgument, OutputOptions
from lowlight.cli.outputs import save_psfs, use_scheduler
from lowlight.cli.parsing import declare_choice_option, declare_option, parse_switch
from lowlight.cli.psf_options import PsfModelOptions, PsfOptions, PsfProvider
from lowlight.cli.restoration_inputs import VarianceProvider, select_for_image
from lowlight.cli.restoration_options import CorrectionOptions, RestorationOptions
from lowlight.core.progress import ProgressCallback
from lowlight.core.registry import DECONVOLVERS, DENOISERS
lazy from lowlight.api.batch import BatchImage, BatchOptions, JobRunner
lazy from lowlight.api.batch_jobs import (
    DEFECT_OUTPUT,
    IMAGE_OUTPUT,
    PSF_OUTPUT,
    REPORT_OUTPUT,
    STD_OUTPUT,
    Job,
    plan_batch,
)
lazy from lowlight.api.batch_options import get_explicit_axes
lazy from lowlight.api.batch_psf import create_psf_stacks
lazy from lowlight.api.deconvolve import plan_deconvolve
lazy from lowlight.api.denoise import plan_denoise
lazy from lowlight.api.plan import Plan
lazy from lowlight.cli.restoration_output import RestorationPrinter
lazy from lowlight.core.stack import Stack
lazy from lowlight.formats import read_all

if TYPE_CHECKING:
    from lowlight.api.request import SharedKeywords
    from lowlight.noise.model import NoiseModel

type _NoiseModels = list[NoiseModel | None] | None
type _PlanFactory = Callable[[BatchImage, _NoiseModels, SharedKeywords], Plan[Stack]]


def run_denoise(
    inputs: InputsArgument,
    output: OutputArgument,
    *,
    method: Annotated[str, declare_choice_option("The denoiser", DENOISERS)] = "auto",
    options: RestorationOptions,
    correction_options: CorrectionOptions,
    input_options: InputOptions,
    output_options: OutputOptions,
    detector_options: DetectorOptions,
    console: Console,
) -> None:
    """Remove shot noise and read noise.

    By default, the noise is estimated from each image and determines the amount of smoothing.
    """
    method_settings = options.build_method_settings(method)

    def create_plan(image: BatchImage, noise: _NoiseModels, keywords: SharedKeywords) -> Plan[Stack]:
        return plan_denoise(
            image.stack, noise, None, method_settings, options.strength, options.keep_flux, **keywords
        )

    command = _Command(console, options, correction_options, input_options, output_options, detector_options)
    command.restore_inputs(inputs, output, create_plan, fill_default=False)


def run_deconvolve(
    inputs: InputsArgument,
    output: OutputArgument,
    *,
    psf_options: PsfOptions,
    method: Annotated[str, declare_choice_option("The deconvolver", DECONVOLVERS)] = "auto",
    target_fwhm: Annotated[
        float | None, declare_option("The width of a point source in the result, in pixels.", "NUMBER")
    ] = None,
    iterations: Annotated[
        int | None, declare_option("The iteration count, in place of the method's own.", "COUNT")
    ] = None,
    background: Annotated[
        str, declare_option("The lower bound of the result: auto, a number or a file.", "LEVEL")
    ] = "auto",
    psf_oversampling: Annotated[
        float, declare_option("The number of PSF pixels per image pixel.", "NUMBER", group="PSF")
    ] = 1,
    refine_psf: Annotated[
        str,
        declare_option(
            "auto (the default) corrects a PSF that the data clearly reject; off keeps it.",
            "auto|off",
            group="PSF",
        ),
    ] = "auto",
    save_psf: Annotated[
        str | None,
        declare_option("Save the PSF that was used; in a batch, into a directory/.", "FILE", group="PSF"),
    ] = None,
    options: RestorationOptions,
    correction_options: CorrectionOptions,
    model_options: PsfModelOptions,
    input_options: InputOptions,
    output_options: OutputOptions,
    detector_options: DetectorOptions,
    console: Console,
) -> None:
    """Remove blur and noise.

    By default, the PSF comes from the optics in the file, else its point sources, else the scene.
    """
    method_settings = options.build_method_settings(method)
    refinement: Literal["auto", False] = "auto" if parse_switch(refine_psf, "refine_psf") else False
    psf_provider = PsfProvider(psf_options, model_options, is_automatic_by_default=True)
    auxiliary_inputs = psf_options.input_paths
    backgrounds: Sequence[str | float | Stack]
    try:
        backgrounds = [background if background == "auto" else float(background)]
    except ValueError:
        backgrounds, auxiliary_inputs = read_all(background), [*auxiliary_inputs, background]

    def create_plan(image: BatchImage, noise: _NoiseModels, keywords: SharedKeywords) -> Plan[Stack]:
        stack, given_psfs = psf_provider.resolve_psfs(console, image.stack)
        psf = given_psfs or "auto"
        plan = plan_deconvolve(
            stack, psf, noise, get_explicit_axes(stack), method_settings, options.strength, iterations,
            select_for_image(backgrounds, image, "--background"), psf_oversampling,
            refine_psf=refinement, target_fwhm=target_fwhm, keep_flux=options.keep_flux, **keywords,
        )  # fmt: skip
        psf_provider.print_psfs(console, plan)
        if PSF_OUTPUT in image.job.outputs:
            path = image.job.get_image_output(PSF_OUTPUT, image.index, image.count)
            save_psfs(console, path, create_psf_stacks(plan, psf), output_options.overwrite)
        return plan

    command = _Command(
        console, options, correction_options, input_options, output_options, detector_options,
        auxiliary_inputs, {PSF_OUTPUT: save_psf},
    )  # fmt: skip
    command.restore_inputs(inputs, output, create_plan, fill_default="auto")


@dataclass(frozen=True)
class _Command:
    """The options that both commands have, and the other files that one of them reads and writes."""

    console: Console
    options: RestorationOptions
    corrections: CorrectionOptions
    input_options: InputOptions
    output_options: OutputOptions
    detector_options: DetectorOptions
    auxiliary_inputs: Sequence[str] = ()
    auxiliary_outputs: dict[str, str | None] = field(default_factory=dict)

    def restore_inputs(
        self, inputs: list[str], output: str, create_plan: _PlanFactory, fill_default: bool | Literal["auto"]
    ) -> None:
        console, options, output_options = self.console, self.options, self.output_options
        noise_models = self.detector_options.build_noise_models()
        if noise_models and options.variance:
            raise ValueError(
                "--variance replaces the noise model, so it cannot be combined with detector options"
            )
        masks = read_all(options.mask, flags=0) if options.mask else None
        variances = VarianceProvider(options.variance) if options.variance else None
        shared_keywords: SharedKeywords = {
            "correct_defects": self.corrections.parse_defect_kinds(),
            "fill_missing": self.corrections.parse_fill_rule(fill_default),
            "mosaic": self.corrections.parse_mosaic(),
            "device": options.device,
            "memory": options.memory,
        }

        def create_image_plan(image: BatchImage, progress: ProgressCallback) -> Plan[Stack]:
            keywords = shared_keywords.copy()
            keywords["mask"] = select_for_image(masks, image, "--mask") if masks else None
            keywords["variance"] = variances.resolve_variance(console, image) if variances else None
            keywords["progress"] = progress
            return create_plan(image, noise_models, keywords)

        runner = JobRunner(create_image_plan, self._create_batch_options(output))

        def run_job(job: Job) -> None:
            with console.track_progress("computing") as progress:
                printer = RestorationPrinter(
                    console,
                    progress,
                    output_options.overwrite,
                    options.dictionary or (),
                    console.json or bool(options.report),
                )
                runner.restore_job(job, printer)

        jobs = self._plan_jobs(inputs, output)
        with use_scheduler(console, output_options.scheduler):
            track_jobs(console, jobs, runner.find_skip_reason, run_job)

    def _create_batch_options(self, output: str) -> BatchOptions:
        return BatchOptions(
            image=self.input_options.image,
            axes=self.input_options.axes,
            flags=self.input_options.flags,
            dtype=self.output_options.dtype,
            overwrite=self.output_options.overwrite,
            skip_existing=self.output_options.skip_existing,
            has_error_extension=self.options.has_error_extension(output),
            is_lazy=self.output_options.scheduler is not None,
        )

    def _plan_jobs(self, inputs: list[str], output: str) -> list[Job]:
        options = self.options
        outputs = {
            IMAGE_OUTPUT: output,
            STD_OUTPUT: None if options.has_error_extension(output) else options.std,
            DEFECT_OUTPUT: self.corrections.save_defects,
            REPORT_OUTPUT: options.report,
            "save_dictionary": options.save_dictionary,
            **self.auxiliary_outputs,
        }
        other_inputs = [
            self.detector_options.noise,
            options.mask,
            options.variance,
            *(options.dictionary or ()),
        ]
        return plan_batch(
            inputs,
            outputs,
            is_stacked=self.input_options.stack,
            image_suffix=self.output_options.format,
            auxiliary_inputs=[*self.auxiliary_inputs, *other_inputs],
        )
