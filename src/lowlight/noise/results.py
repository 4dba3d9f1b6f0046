"""The results of noise estimation."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lowlight.core.types import Float64Array
from lowlight.noise.model import NoiseModel

# The half-width of a two-sided 95 % normal interval, in standard errors.
Z_95 = 1.96

OFFSET_GIVEN = "the offset was given, and the read noise is derived from it"
OFFSET_UNKNOWN = (
    "offset and read noise were not separated: the offset is the level at which the variance would be 0"
)
OFFSET_COUNTS = "the pixels are photon counts: the offset is their minimum, and the read noise is 0"
OFFSET_CONSTANT = (
    "the noise is constant: the offset is the typical level, and the read noise is the total noise"
)


@dataclass(frozen=True, eq=False)
class ChannelFit:
    """The noise model of one channel, with the measurements that it was fitted to.

    Attributes
    ----------
    model : NoiseModel or None
        None for a constant channel. A gain of 0 means constant noise: the gain was not measurable.
    method : str
        The name of the estimator.
    means, variances : ndarray
        1-D. The measured variance (ADU²) at each mean (ADU).
    intervals : mapping
        95 % confidence intervals of those of ``gain``, ``offset`` and ``read_noise`` that were fitted.
    warnings : tuple of str
        Problems that the user can act on.
    offset_source : str
        A description of how offset and read noise were separated.
    notes : tuple of str
        Limits of the estimate that require no action, because a restoration allows for them.
    """

    model: NoiseModel | None
    method: str
    means: Float64Array = field(default_factory=lambda: np.empty(0))
    variances: Float64Array = field(default_factory=lambda: np.empty(0))
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    offset_source: str = OFFSET_UNKNOWN
    notes: tuple[str, ...] = ()

    def describe(self) -> str:
        """Format the model, its intervals, its offset source and its notes, one per line."""
        if self.model is None:
            return "no noise: the pixels are constant or missing"
        is_measured = "read_noise" in self.intervals or self.offset_source == OFFSET_COUNTS
        lines = [f"{self.model.describe(is_read_noise_measured=is_measured)} (method {self.method})"]
        if self.intervals:
            interval_texts = (
                f"{name.replace('_', ' ')} {lower:.5g} to {upper:.5g}"
                for name, (lower, upper) in self.intervals.items()
            )
            lines.append(f"95 % intervals: {', '.join(interval_texts)}")
        return "\n".join([*lines, self.offset_source, *self.notes])

    def to_dict(self) -> dict[str, object]:
        """Serialise every attribute to JSON-compatible values."""
        return {
            "model": self.model and self.model.to_dict(),
            "method": self.method,
            "intervals": {name: list(map(float, bounds)) for name, bounds in self.intervals.items()},
            "offset_source": self.offset_source,
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "means": self.means.tolist(),
            "variances": self.variances.tolist(),
        }


@dataclass(frozen=True, eq=False)
class NoiseFit:
    """The noise of an image. It is accepted as the `noise` argument of `denoise` and `deconvolve`.

    Attributes
    ----------
    channels : tuple of ChannelFit
        One per channel.
    """

    channels: tuple[ChannelFit, ...]

    @property
    def models(self) -> list[NoiseModel | None]:
        """One model per channel; None for a constant channel."""
        return [channel_fit.model for channel_fit in self.channels]

    @property
    def model(self) -> NoiseModel:
        """The model of a single-channel image."""
        if len(self.channels) > 1:
            raise ValueError(f"the image has {len(self.channels)} channels, each with its model; use .models")
        if self.channels[0].model is None:
            raise ValueError("the image is constant or has no valid pixels, so it has no noise model")
        return self.channels[0].model

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings of all channels, prefixed with the channel index if there are several channels."""
        return _join_channel_messages([channel_fit.warnings for channel_fit in self.channels])

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes of all channels, prefixed as the warnings are."""
        return _join_channel_messages([channel_fit.notes for channel_fit in self.channels])

    def describe(self) -> str:
        """Format the description of every channel, without the warnings."""
        return "\n".join(
            add_channel_prefix(channel_fit.describe(), channel, len(self.channels))
            for channel, channel_fit in enumerate(self.channels)
        )

    def to_dict(self) -> dict[str, object]:
        """Serialise every channel to JSON-compatible values."""
        return {"channels": [channel_fit.to_dict() for channel_fit in self.channels]}


def _join_channel_messages(channel_messages: list[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(
        add_channel_prefix(message, channel, len(channel_messages))
        for channel, messages in enumerate(channel_messages)
        for message in messages
    )


def add_channel_prefix(text: str, channel: int, channel_count: int) -> str:
    """Prefix a message with its channel index if the image has several channels.

    Parameters
    ----------
    text : str
    channel : int
        Zero-based.
    channel_count : int
    """
    return f"channel {channel}: {text}" if channel_count > 1 else text
