"""The quality report of a plan, measured on a bounded sample and without a ground truth."""

import math
from dataclasses import replace

import numpy as np

from lowlight.api.plan import Plan
from lowlight.api.quality_report import ChannelQuality, QualityReport, ResidualQuality, Verdict
from lowlight.api.quality_sample import Estimate, RestoredSample, ResultReader, SampleRestorer
from lowlight.artifacts.inpainting import inpaint_nan
from lowlight.core.progress import ExecutionContext, ProgressCallback, ignore_progress
from lowlight.core.types import Float32Array
from lowlight.deconvolution.base import Deconvolver
from lowlight.noise.model import NoiseModel
from lowlight.operators.filters import apply_gaussian_filter
from lowlight.optics.psf_field import measure_kernel_fwhm
from lowlight.quality.residual import compute_tolerance, measure_noise_ratio, measure_std, measure_structure
from lowlight.quality.ring_correlation import (
    MIN_SIDE,
    RingCorrelation,
    compute_ring_correlation,
    find_resolution,
)
from lowlight.quality.source_widths import SourceMeasurement, measure_sources

__all__ = ["ChannelQuality", "QualityReport", "assess_quality"]

# The background is this percentile of the predicted counts.
_BACKGROUND_PERCENTILE = 10
# The flux is reported if the input's own is known to this fraction.
_MAX_FLUX_ERROR = 0.03
# The fraction of the noise variance by which an estimated noise model may be wrong. Stein's estimate of the
# error is wrong by the same amount.
_NOISE_MODEL_TOLERANCE = 0.03
# Results of `auto` with the true PSF and noise model have no significant structure.
_MAX_STRUCTURE = 0.25
# Beyond this factor the halves' correlation approaches the threshold of the FRC.
_MAX_NOISE_RATIO = 1.25
# Nothing is narrower than the PSF. The factor allows for the noise of a measured FWHM.
_MIN_SOURCE_WIDTH_RATIO = 0.8
# In pixels: the default deconvolution draws a bright point source about this wide, however sharp it is.
_DEFAULT_RENDERING_FWHM = 1.5
# In pixels. A volume's prediction lacks the defocused light from outside the sample, which is smoother than
# this: with the true widefield PSF, no structure is left at 8 pixels or less.
_HAZE_SIGMA = 6


def assess_quality(
    plan: Plan, read_result: ResultReader | None = None, progress: ProgressCallback | None = None
) -> QualityReport:
    """Measure the resolution, signal-to-noise ratio, flux and residual of a restoration.

    A bounded sample of each channel is restored three to five times, whatever the size of the image.

    Parameters
    ----------
    plan : Plan
        From `plan_denoise` or `plan_deconvolve`.
    read_result : callable, optional
        Returns a window (one slice per dimension) of the computed result. By default it is restored again.
    progress : callable, optional
        Called with the completed fraction; it cancels by raising.

    Returns
    -------
    QualityReport

    Examples
    --------
    >>> import numpy as np
    >>> from lowlight.api.denoise import plan_denoise
    >>> photons = 20 + 10 * np.sin(np.arange(128) / 3) * np.ones((128, 1))
    >>> report = assess_quality(plan_denoise(np.random.default_rng(0).poisson(photons)))
    >>> report.channels[0].residual.verdict
    'noise'
    """
    if not isinstance(plan, Plan):
        raise ValueError(
            f"plan must be the result of plan_denoise or plan_deconvolve, not {type(plan).__name__}"
        )
    for name, function in (("read_result", read_result), ("progress", progress)):
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function, not {type(function).__name__}")
    context, models = ExecutionContext(report_progress=progress or ignore_progress), plan.noise_models
    channels: list[ChannelQuality | None] = [None] * len(models)
    if plan.restoration.strength:
        restorer = SampleRestorer(plan, read_result)
        for index, model in enumerate(models):
            channel_context = context.with_progress_range(index / len(models), (index + 1) / len(models))
            if model:
                channels[index] = _assess_channel(plan, restorer, index, model, channel_context)
    context.report_progress(1)
    return QualityReport(
        tuple(channels), plan.defects.report if plan.defects else None, *_get_pixel_size(plan)
    )


def _assess_channel(
    plan: Plan, restorer: SampleRestorer, index: int, model: NoiseModel, context: ExecutionContext
) -> ChannelQuality | None:
    sample = restorer.restore_sample(index, model, context)
    if not sample.variance.any():
        return None
    deconvolver, period = restorer.get_deconvolver(index), plan.mosaic.period if plan.mosaic else 1
    background = float(
        np.percentile(sample.reference.prediction[np.isfinite(sample.counts)], _BACKGROUND_PERCENTILE)
    )
    sources = _measure_sample_sources(sample, plan.restoration.layout.depth_axis)
    fwhm_before, fwhm_after = (
        (math.sqrt(math.prod(sources.fwhm_before[-2:])), math.sqrt(math.prod(sources.fwhm_after[-2:])))
        if sources
        else (None, None)
    )
    psf_fwhm = math.sqrt(measure_kernel_fwhm(deconvolver.psf)[-2:].prod()) if deconvolver else None
    residual = _assess_residual(sample, background, model, deconvolver)
    if deconvolver and not deconvolver.psf_field and psf_fwhm and fwhm_before:
        is_psf_too_wide = fwhm_before < _MIN_SOURCE_WIDTH_RATIO * psf_fwhm
        residual = replace(residual, verdict="wrong_psf") if is_psf_too_wide else residual
    # The halves of a split by a wrong noise model are not independent.
    frc = _correlate_halves(sample, period) if _is_noise_model_valid(residual.noise_ratio) else None
    resolution_before, resolution_after = (
        find_resolution([period * frequency for frequency in frc.frequencies], curve) if frc else None
        for curve in ((frc.before, frc.after) if frc else ((), ()))
    )
    # The error map assumes the PSF and the noise model.
    is_model_valid = residual.verdict in ("noise", "lost_signal")
    snr_before, snr_after = (
        _estimate_snrs(sample, residual.noise_ratio or 1, deconvolver is not None)
        if is_model_valid
        else (None, None)
    )
    axial_sources = sources if sources and len(sources.fwhm_before) == 3 else None
    return ChannelQuality(
        name=_get_channel_name(plan, index),
        sample_pixel_count=int(np.isfinite(sample.counts).sum()),
        resolution_before=resolution_before and period * resolution_before,
        resolution_after=resolution_after and period * resolution_after,
        ring_correlation=frc,
        source_count=sources.count if sources else 0,
        fwhm_before=fwhm_before and period * fwhm_before,
        fwhm_after=fwhm_after and period * fwhm_after,
        axial_fwhm_before=axial_sources.fwhm_before[0] if axial_sources else None,
        axial_fwhm_after=axial_sources.fwhm_after[0] if axial_sources else None,
        psf_fwhm=psf_fwhm and period * psf_fwhm,
        snr_before=snr_before,
        snr_after=snr_after,
        flux_ratio=_measure_flux_ratio(sample, background),
        source_flux_ratio=sources.flux_ratio if sources else None,
        residual=residual,
    )


def _correlate_halves(sample: RestoredSample, period: int) -> RingCorrelation | None:
    """Return the FRC, with frequencies per pixel of an image whose sample has a pitch of `period`."""
    if min(sample.counts.shape[1:]) < MIN_SIDE:
        return None
    frc = compute_ring_correlation(
        [sample.counts + sample.noise, sample.counts - sample.noise],
        [half.scene for half in sample.halves],
        [half.prediction for half in sample.halves],
        sample.variance,
    )
    return replace(frc, frequencies=tuple(frequency / period for frequency in frc.frequencies))


def _measure_sample_sources(sample: RestoredSample, depth_axis: str) -> SourceMeasurement | None:
    def split_blocks(array: Float32Array) -> list[Float32Array]:
        """Return each window's volume, or its central plane: a movie's frames show the same sources."""
        blocks = np.split(array, sample.window_count)
        return [block if depth_axis == "Z" else block[len(block) // 2] for block in blocks]

    return measure_sources(*map(split_blocks, (sample.counts, sample.result.scene, sample.result.prediction)))


def _estimate_snrs(sample: RestoredSample, noise_ratio: float, has_psf: bool) -> tuple[float, float]:
    """Return the signal-to-noise ratios of the input and of the result against the scene, in dB.

    The errors are those that the error map expects, within limits. Stein's unbiased risk estimate (SURE)
    measures the prediction's error with no prior, to a few percent of the noise variance. That bounds the
    result's error on both sides, or with a PSF, which attenuates errors, from below.
    """
    valid_mask = np.isfinite(sample.counts)

    def compute_power(array: Float32Array) -> float:
        return float(np.mean(np.square(array[valid_mask], dtype=float)))

    mean, posterior_variance = sample.reference.scene, compute_power(sample.reference_std)
    noise_variance = noise_ratio * float(sample.variance[valid_mask].mean())
    input_error = posterior_variance + compute_power(sample.counts - mean) if has_psf else noise_variance
    covariance = noise_ratio * float(np.mean((sample.response * sample.noise)[valid_mask], dtype=float))
    risk = compute_power(sample.counts - sample.result.prediction) - noise_variance + 2 * covariance
    standard_error = noise_ratio * math.sqrt(2 * compute_power(sample.variance) / valid_mask.sum())
    tolerance = math.hypot(_NOISE_MODEL_TOLERANCE * noise_variance, 2 * standard_error)
    result_error = max(posterior_variance + compute_power(sample.result.scene - mean), risk - tolerance)
    if not has_psf:
        result_error = min(result_error, max(risk, 0) + tolerance)
    scene_variance = compute_power(mean - mean[valid_mask].mean()) + posterior_variance
    tiny = 1e-9 * noise_variance
    before, after = (
        10 * math.log10((scene_variance + tiny) / (e + tiny)) for e in (input_error, result_error)
    )
    return before, after


def _measure_flux_ratio(sample: RestoredSample, background: float) -> float | None:
    flux = float(np.nansum(sample.counts - background, dtype=float))
    if math.sqrt(sample.variance.sum(dtype=float)) > _MAX_FLUX_ERROR * flux:
        return None
    return 1 - float(np.nansum(sample.counts - sample.result.prediction, dtype=float)) / flux


def _assess_residual(
    sample: RestoredSample, background: float, model: NoiseModel, deconvolver: Deconvolver | None
) -> ResidualQuality:
    # Correlated noise has too little power at the highest frequencies for the test.
    is_testable = model.correlation.is_white and min(sample.counts.shape[1:]) >= MIN_SIDE
    noise_ratio = measure_noise_ratio(sample.counts, sample.noise, sample.variance) if is_testable else None
    scale, signal = np.float32(noise_ratio or 1), inpaint_nan(sample.reference.prediction - background)
    reference_fwhm = getattr(deconvolver, "target_fwhm", None) or _DEFAULT_RENDERING_FWHM
    rendering_fwhm = reference_fwhm if hasattr(deconvolver, "target_fwhm") else 0

    def measure_misfit(estimate: Estimate, fwhm: float) -> float:
        residual = sample.counts - estimate.prediction
        if deconvolver and len(deconvolver.psf) > 1:
            residual -= apply_gaussian_filter(np.nan_to_num(residual), _HAZE_SIGMA)
        return measure_structure(
            residual, np.sqrt(scale) * sample.noise, scale * sample.variance, signal, fwhm
        )

    structure = measure_misfit(sample.result, rendering_fwhm)
    verdict: Verdict = "noise"
    if not _is_noise_model_valid(noise_ratio):
        verdict = "wrong_noise_model"
    elif structure > _MAX_STRUCTURE:
        # If the posterior mean cannot fit the data either, the regularisation is not the cause.
        is_psf_wrong = deconvolver and measure_misfit(sample.reference, reference_fwhm) > _MAX_STRUCTURE
        verdict = "wrong_psf" if is_psf_wrong else "lost_signal"
    tolerance = compute_tolerance(signal, rendering_fwhm)
    std = measure_std(sample.counts - sample.result.prediction, sample.variance, tolerance)
    return ResidualQuality(verdict, std, structure, noise_ratio)


def _is_noise_model_valid(noise_ratio: float | None) -> bool:
    return noise_ratio is None or 1 / _MAX_NOISE_RATIO <= noise_ratio <= _MAX_NOISE_RATIO


def _get_channel_name(plan: Plan, index: int) -> str:
    channel_index, lattice_index = divmod(index, plan.mosaic.lattice_count if plan.mosaic else 1)
    names = plan.image.stack.metadata.get("channel_names", ()) if plan.image.stack else ()
    name = str(names[channel_index]) if channel_index < len(names) else f"channel {channel_index}"
    return f"{name}, lattice {lattice_index}" if plan.mosaic else name


def _get_pixel_size(plan: Plan) -> tuple[float | None, str]:
    """Return the lateral step and its unit, if the pixels are calibrated and square."""
    stack, y, x = plan.image.stack, plan.image.axes.index("Y"), plan.image.axes.index("X")
    if stack is None or not stack.units[x] or not math.isclose(stack.scale[y], stack.scale[x], rel_tol=0.02):
        return None, ""
    return float(stack.scale[x]), stack.units[x]
