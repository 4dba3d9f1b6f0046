"""Descriptions of a fitted PSF, in physical terms."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lowlight.core.types import Float32Array, Float64Array
from lowlight.optics.psf_field import PSFField, measure_kernel_fwhm


def describe_width(psf: Float32Array | PSFField) -> str:
    """Return the FWHM of `psf` along each axis, or its range over a field."""
    if isinstance(psf, PSFField):
        widths = psf.compute_fwhm_map()
        return f"{widths.min():.1f} to {widths.max():.1f} pixels across the field"
    widths_text = " x ".join(f"{width:.1f}" for width in measure_kernel_fwhm(psf))
    return f"{widths_text} pixels ({', '.join('ZYX'[-psf.ndim :])})"


def describe_estimate(psf: Float32Array | PSFField, source_count: int) -> str:
    """Describe a PSF that was fitted to `source_count` point sources, or to the scene if that is 0."""
    evidence = _describe_sources(source_count) if source_count else "the spectrum of the scene"
    return f"The PSF was fitted to {evidence}; its FWHM is {describe_width(psf)}."


def describe_stretch(kernel: Float32Array, psf: Float32Array | PSFField, source_count: int) -> str:
    """Describe the change from `kernel` to `psf`."""
    evidence = (
        f"The PSF does not match the width of {_describe_sources(source_count)}"
        if source_count
        else "The image is sharper than the PSF permits"
    )
    return f"{evidence}, so its FWHM was changed from {describe_width(kernel)} to {describe_width(psf)}."


def describe_aberration(aberration: Mapping[str, Any], amounts: Float64Array) -> str:
    """Describe the terms of `aberration` whose fitted `amounts` are not 0."""
    parts = []
    if amounts[0]:
        direction = ", with Z running towards the coverslip" if aberration["depth"] < 0 else ""
        parts.append(
            f"the spherical aberration of a focus {abs(aberration['depth']):.1f} µm deep in a medium of "
            f"index {aberration['sample_index']:g}{direction}"
        )
    if amounts[1:].any():
        cosine, sine = aberration["astigmatism"]
        angle = math.degrees(math.atan2(sine, cosine) / 2)
        parts.append(f"an astigmatism of {1000 * np.hypot(cosine, sine):.0f} nm RMS at {angle:.0f}°")
    return f"The image shows {' and '.join(parts)}, which the PSF now includes."


def _describe_sources(count: int) -> str:
    return f"{count} point source{'s' * (count > 1)}"
