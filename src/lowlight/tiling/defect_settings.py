"""The kinds of detector defect, and the settings that are chosen once per channel."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from lowlight.artifacts.noise_floor import NoiseFloor
from lowlight.artifacts.scan_offset import MAX_SCAN_OFFSET
from lowlight.artifacts.spikes import SpikeSettings
from lowlight.core.validation import validate_count, validate_float, validate_positive

DEFECT_KINDS = ("hot_pixels", "cosmic_rays", "stripes", "fixed_pattern", "scan_offset")
"""The values of the argument `correct_defects`."""
DEFECT_BITS = {kind: 1 << index for index, kind in enumerate((*DEFECT_KINDS, "bad_lines"))}
"""The bit of each kind in a defect map. Bad lines are corrected with hot pixels, and with stripes."""


@dataclass(frozen=True)
class ChannelDefects:
    """What a sample shows about the defects of one channel. Levels and sigmas are in the image's units."""

    noise: NoiseFloor
    spikes: SpikeSettings
    scan_offset: float = 0.0
    """The displacement of the odd rows along X, in pixels."""
    stripe_sigmas: tuple[float, float] = (0.0, 0.0)
    """The sigmas of the offsets of rows and of columns that are estimated in each plane; 0 for none."""
    clipping_levels: tuple[float, ...] = ()
    """Values of saturation and padding, from which no offset is subtracted."""
    static_frame_count: int = 0
    """The number of evenly spaced planes from which the defects common to all planes are measured."""
    is_calibrated: bool = False
    """Whether the noise model has per-pixel maps, which already describe every static defect."""

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values."""
        return {
            name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Return the settings that `to_dict` recorded; raise ValueError if `values` is anything else."""
        try:
            noise, spikes = (
                {name: validate_float(value, name) for name, value in values[group].items()}
                for group in ("noise", "spikes")
            )
            validate_positive(noise["base_sigma"], "base_sigma")
            row_sigma, column_sigma = (validate_float(n, "stripe_sigmas", 0) for n in values["stripe_sigmas"])
            return cls(
                NoiseFloor(**noise),
                SpikeSettings(**spikes),
                validate_float(values["scan_offset"], "scan_offset", -MAX_SCAN_OFFSET, MAX_SCAN_OFFSET),
                (row_sigma, column_sigma),
                tuple(float(level) for level in values["clipping_levels"] if math.isfinite(level)),
                validate_count(values["static_frame_count"], "static_frame_count", 0),
                bool(values["is_calibrated"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"correct_defects has invalid settings for a channel: {error!r}") from error
