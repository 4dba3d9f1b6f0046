"""The result of `assess_quality`, and its plain text."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from lowlight.api.defects import DefectReport
from lowlight.quality.ring_correlation import RingCorrelation

type Verdict = Literal["noise", "lost_signal", "wrong_psf", "wrong_noise_model"]

_VERDICT_TEXTS: dict[Verdict, str] = {
    "noise": "consistent with noise",
    "lost_signal": "holds signal that the result lacks",
    "wrong_psf": "the PSF does not fit the data",
    "wrong_noise_model": "the noise model does not fit the data",
}


@dataclass(frozen=True)
class ResidualQuality:
    """What the input minus the result shows. A deconvolved result is first blurred by the PSF."""

    verdict: Verdict
    std: float
    """In sigmas of the noise. A good result has slightly less than 1."""
    structure: float
    """The significant power beyond the noise's at scales of 1 to 4 pixels, relative to the noise's."""
    noise_ratio: float | None
    """The input's noise variance over the model's; 1 unless they differ significantly."""


@dataclass(frozen=True)
class ChannelQuality:
    """The figures of one channel, measured on a sample. A figure that cannot be measured is None.

    Lengths are in pixels of the image.
    """

    name: str
    sample_pixel_count: int
    resolution_before: float | None
    """The lateral period at which the Fourier ring correlation falls to 1/7."""
    resolution_after: float | None
    ring_correlation: RingCorrelation | None
    source_count: int
    """The number of point sources from which the widths and `source_flux_ratio` are measured."""
    fwhm_before: float | None
    fwhm_after: float | None
    axial_fwhm_before: float | None
    axial_fwhm_after: float | None
    psf_fwhm: float | None
    snr_before: float | None
    """The variance of the scene over the mean squared error, in dB."""
    snr_after: float | None
    flux_ratio: float | None
    """The result's flux above the background over the input's."""
    source_flux_ratio: float | None
    residual: ResidualQuality

    @property
    def snr_gain(self) -> float | None:
        """In dB."""
        return None if self.snr_after is None or self.snr_before is None else self.snr_after - self.snr_before


@dataclass(frozen=True)
class QualityReport:
    """How far a restoration can be trusted."""

    channels: tuple[ChannelQuality | None, ...]
    """None for a channel that is not restored, or has no valid pixel. A colour mosaic has one per lattice."""
    defects: DefectReport | None
    """None if `correct_defects` is off."""
    pixel_size: float | None = None
    """The lateral step, in `unit`, if the image is calibrated."""
    unit: str = ""

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the user can act on."""
        return tuple(
            self._add_prefix(channel, warning)
            for channel in self.channels
            if channel and (warning := _get_warning(channel.residual))
        )

    def describe(self) -> list[str]:
        """Return a few lines of plain text per channel, and one on the defects."""
        lines = [
            self._add_prefix(channel, line)
            for channel in self.channels
            if channel
            for line in self.describe_channel(channel)
        ]
        return [*(lines or ["No pixel was restored"]), self.describe_defects()]

    def describe_channel(self, channel: ChannelQuality) -> list[str]:
        """Return the lines of `describe` for one of `channels`, without its name."""
        lines = [
            f"Resolution (FRC): {self._format_lengths(channel.resolution_before, channel.resolution_after)}"
        ]
        if channel.source_count:
            text = self._format_lengths(channel.fwhm_before, channel.fwhm_after)
            if channel.axial_fwhm_before and channel.axial_fwhm_after:
                text += f"; along Z {channel.axial_fwhm_before:.1f} to {channel.axial_fwhm_after:.1f} planes"
            psf_text = f"; the PSF's is {channel.psf_fwhm:.1f} px" if channel.psf_fwhm else ""
            lines.append(f"FWHM of {channel.source_count} point sources: {text}{psf_text}")
        snr_text = "not measurable"
        if channel.snr_gain is not None:
            snr_text = f"{channel.snr_before:.1f} to {channel.snr_after:.1f} dB ({channel.snr_gain:+.1f} dB)"
        flux_text = (
            "too faint to measure" if channel.flux_ratio is None else f"{100 * channel.flux_ratio:.1f} %"
        )
        if channel.source_flux_ratio is not None:
            flux_text += f"; in point sources {100 * channel.source_flux_ratio:.1f} %"
        return [
            *lines,
            f"Signal-to-noise ratio: {snr_text}",
            f"Flux kept: {flux_text}",
            f"Residual: {_VERDICT_TEXTS[channel.residual.verdict]} ({channel.residual.std:.2f} sigma)",
        ]

    def describe_defects(self) -> str:
        """Return the line of `describe` on the defects."""
        if self.defects is None:
            return "Defects corrected: none (correction is off)"
        counts = [f"{kind.replace('_', ' ')} {count:,} px" for kind, count in self.defects["counts"].items()]
        inspected_count = self.defects["inspected_pixel_count"]
        is_sample = counts and inspected_count < self.defects["pixel_count"]
        suffix = f", in a sample of {inspected_count:,} px" if is_sample else ""
        return f"Defects corrected: {', '.join(counts) or 'none found'}{suffix}"

    def to_dict(self) -> dict[str, Any]:
        """Return every figure, and the warnings, as JSON values."""
        channels = [channel and asdict(channel) | {"snr_gain": channel.snr_gain} for channel in self.channels]
        values = asdict(self) | {"channels": channels, "warnings": self.warnings}
        return {name: _convert_to_json(value) for name, value in values.items()}

    def _add_prefix(self, channel: ChannelQuality, text: str) -> str:
        return f"{channel.name}: {text}" if len(self.channels) > 1 else text

    def _format_lengths(self, before: float | None, after: float | None) -> str:
        if before is None and after is None:
            return "not measurable"
        text = (
            " to ".join("none" if length is None else f"{length:.1f}" for length in (before, after)) + " px"
        )
        if self.pixel_size and before and after:
            text += f" ({before * self.pixel_size:.3g} to {after * self.pixel_size:.3g} {self.unit})"
        return text


def _get_warning(residual: ResidualQuality) -> str | None:
    match residual.verdict:
        case "lost_signal":
            return "the residual holds signal that the result lacks; lower strength, or use method 'auto'"
        case "wrong_psf":
            return (
                "no scene blurred by this PSF fits the data; check the PSF's width, and mask anything "
                "sharper than it, such as overscan or cosmic rays"
            )
        case "wrong_noise_model":
            return (
                f"the noise variance is about {residual.noise_ratio:.2g} times the noise model's; "
                "check the gain and offset, or calibrate the detector"
            )
    return None


def _convert_to_json(value: object) -> object:
    """Return `value` with lists in place of tuples, and None in place of non-finite numbers."""
    match value:
        case dict():
            return {key: _convert_to_json(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_convert_to_json, value))
        case float() if not math.isfinite(value):
            return None
    return value
