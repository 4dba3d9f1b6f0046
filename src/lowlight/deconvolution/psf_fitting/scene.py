"""The width of a PSF from an extended scene."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from lowlight.core.types import Float32Array, Float64Array
from lowlight.deconvolution.psf_fitting.held_out import HeldOutTest
from lowlight.deconvolution.psf_fitting.profiles import KernelProfile, MoffatProfile, Stretch, crop_kernel
from lowlight.deconvolution.psf_fitting.sources import is_well_sampled, measure_sharpest_scale
from lowlight.deconvolution.psf_fitting.spectrum import PowerSpectrum, SpectrumCurve, TransferPower
from lowlight.restoration import Tile

MAX_TRIAL_KERNEL_SHAPE = (25, 129, 129)
"""A larger PSF is cropped to this for a fit."""
MAX_TRIAL_VOLUME_SHAPE = (25, 41, 41)
MIN_SCALE = 0.3
"""A given PSF is not narrowed below this fraction of its width."""

_SCALES = np.geomspace(MIN_SCALE, 1, 81)
# A power law alone prefers a narrower PSF than the exact one on sharp photographs and on scenes with point
# sources. A scale below this, at this Δχ², is therefore only a candidate, which needs further evidence.
_MAX_CANDIDATE_SCALE, _MIN_CANDIDATE_GAIN = 0.93, 6.0
# The evidence is the spectrum's Δχ² plus this multiple of the held-out pixels' Δχ², which varies by about 50
# with the iteration count alone.
_HELD_OUT_WEIGHT, _MIN_EVIDENCE = 0.04, 9.0
# This Δχ² of the held-out pixels suffices alone. Exact PSFs reached 143 on 135 simulated images.
_DECISIVE_HELD_OUT_GAIN = 400.0
# Only point sources give a scene a smaller γ than this.
_MIN_EXTENDED_SLOPE = 1.2
# The fitted width includes the scene's own blur, and a PSF that is too wide costs three times as many dB as
# one that is too narrow by the same fraction.
_REFINED_WIDTH_FACTOR, _BLIND_WIDTH_FACTOR = 0.96, 0.92
# With no PSF given, the width is the narrowest whose χ² is within this of the minimum.
_BLIND_COST_MARGIN = 1.0
# A spectrum that reaches the noise within a small dynamic range, ln(max power / min power), does not separate
# the PSF from the scene's own blur. The width of a plane's PSF is multiplied by a factor that is interpolated
# between these ranges. On 69 simulated planes, those with a range below 6.3 were 1.4 dB worse than denoising
# on average with a factor of 1, and 0.3 dB better with 0.5.
_DYNAMIC_RANGE_LIMITS, _DYNAMIC_RANGE_WIDTH_FACTORS = (6.0, 9.0), (0.55, 1.0)
_BLIND_FWHMS = np.geomspace(0.5, 40, 221)
# A Moffat profile of β = 2.5 also approximates the wings of an Airy pattern.
_WING_WEIGHT = 0.4
# Wings are fitted only if they lower χ² by this much, since excess wings make dark rings.
_MIN_WING_GAIN = 1.0
# In pixels per lateral pixel. A longer axial extent is that of the specimen: Z steps exceed the pixel size.
_MAX_AXIAL_RATIO = 3.0
# The last checkpoints are reached only by bright point sources, whose restoration converges slowly.
_PLANE_CHECKPOINTS, _VOLUME_CHECKPOINTS = (8, 15, 40, 100, 250, 600), (8, 15, 40, 100)


class _Candidate(NamedTuple):
    scale: float = 1.0
    gain: float = 0.0
    """The Δχ² of the spectrum."""


def refine_scene_width(
    tiles: Sequence[Tile], spectrum: PowerSpectrum, kernel: Float32Array
) -> Stretch | None:
    """Return the stretch that narrows a trial `kernel`, if the scene is sharper than it permits; else None.

    A scene that is smoother than `kernel` is no evidence against it, so it is never widened.
    """
    curve = spectrum.get_lateral_curve()
    if curve is None or not spectrum.has_white_noise:
        return None
    lateral_power, axial_power = spectrum.get_kernel_powers(kernel)
    lateral = _select_candidate(curve, lateral_power)
    axial = _select_candidate(spectrum.get_axial_curve(), axial_power)
    if lateral.scale == axial.scale == 1:
        return None
    profile = KernelProfile(kernel)

    @cache
    def create_test() -> HeldOutTest:
        return HeldOutTest(tiles, profile.fwhm[-1] * lateral.scale)

    @cache
    def compute_error(lateral_scale: float, axial_scale: float) -> float:
        trial = Stretch.from_scales(lateral_scale, axial_scale).create_psf(profile)
        assert isinstance(trial, np.ndarray)
        return create_test().compute_error(
            trial, _PLANE_CHECKPOINTS if kernel.ndim == 2 else _VOLUME_CHECKPOINTS
        )

    lateral_scale = axial_scale = 1.0
    if (
        lateral.scale < 1
        and is_well_sampled(kernel)
        and (source_scale := measure_sharpest_scale(tiles, profile))
    ):
        lateral_scale = source_scale
    elif lateral.scale < 1:
        # No point source was found, so a flat spectrum is not explained by them.
        is_flat = curve.compute_slope(lateral_power) < _MIN_EXTENDED_SLOPE
        candidate = lateral if is_flat else _select_candidate(curve, lateral_power, allow_points=True)
        evidence = candidate.gain + _HELD_OUT_WEIGHT * (
            compute_error(1, 1) - compute_error(candidate.scale, 1)
        )
        if evidence > (_MIN_CANDIDATE_GAIN if is_flat else _MIN_EVIDENCE):
            lateral_scale = candidate.scale * _REFINED_WIDTH_FACTOR
        elif compute_error(1, 1) - compute_error(lateral.scale, 1) > _DECISIVE_HELD_OUT_GAIN:
            lateral_scale = lateral.scale * _REFINED_WIDTH_FACTOR
    if axial.scale < 1:
        held_out_gain = compute_error(lateral_scale, 1) - compute_error(lateral_scale, axial.scale)
        if axial.gain + _HELD_OUT_WEIGHT * held_out_gain > _MIN_EVIDENCE:
            axial_scale = axial.scale * _REFINED_WIDTH_FACTOR
    return None if lateral_scale == axial_scale == 1 else Stretch.from_scales(lateral_scale, axial_scale)


def estimate_scene_profile(spectrum: PowerSpectrum, is_volume: bool) -> MoffatProfile | None:
    """Return the narrowest profile that explains `spectrum`; None if it has too little signal.

    The profile of a volume is a Gaussian, or a plane if the planes have no detail in common.
    """
    curve = spectrum.get_lateral_curve()
    if curve is None:
        return None
    gaussian = MoffatProfile((1.0, 1.0))
    costs, wing_weight = curve.compute_costs(gaussian.compute_transfer_power, _BLIND_FWHMS), 0.0
    if not is_volume:
        moffat = MoffatProfile((1.0, 1.0), _WING_WEIGHT)
        moffat_costs = curve.compute_costs(moffat.compute_transfer_power, _BLIND_FWHMS)
        if moffat_costs.min() < costs.min() - _MIN_WING_GAIN:
            costs, wing_weight = moffat_costs, _WING_WEIGHT
    fwhm = _select_narrow_fwhm(costs)
    if not is_volume:
        fwhm *= float(
            np.interp(np.ptp(curve.log_powers), _DYNAMIC_RANGE_LIMITS, _DYNAMIC_RANGE_WIDTH_FACTORS)
        )
    if (axial_curve := spectrum.get_axial_curve()) is None:
        return MoffatProfile((fwhm, fwhm), wing_weight)
    axial_fwhm = _select_narrow_fwhm(axial_curve.compute_costs(gaussian.compute_transfer_power, _BLIND_FWHMS))
    return MoffatProfile((min(axial_fwhm, _MAX_AXIAL_RATIO * fwhm), fwhm, fwhm))


def crop_trial_kernel(kernel: Float32Array) -> Float32Array:
    """Return the central part of a YX or ZYX `kernel` that is used in a fit."""
    return crop_kernel(kernel, MAX_TRIAL_KERNEL_SHAPE if kernel.ndim == 2 else MAX_TRIAL_VOLUME_SHAPE)


def _select_candidate(
    curve: SpectrumCurve | None, transfer_power: TransferPower, *, allow_points: bool = False
) -> _Candidate:
    """Return the scale that fits `curve`, if it is clearly below 1; otherwise a scale of 1."""
    if curve is None:
        return _Candidate()
    costs = curve.compute_costs(transfer_power, _SCALES, allow_points=allow_points)
    # A scene that is no power law weakens the evidence, and the change is then the smallest that it permits.
    excess = max(costs.min() / len(curve.frequencies), 1)
    scale, gain = float(_SCALES[costs - costs.min() <= excess - 1][-1]), float(costs[-1] - costs.min())
    is_clear = scale < _MAX_CANDIDATE_SCALE and gain > _MIN_CANDIDATE_GAIN
    return _Candidate(scale, gain / excess) if is_clear else _Candidate()


def _select_narrow_fwhm(costs: Float64Array) -> float:
    return float(_BLIND_FWHMS[np.argmax(costs <= costs.min() + _BLIND_COST_MARGIN)] * _BLIND_WIDTH_FACTOR)
