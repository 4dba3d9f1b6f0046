"""The check that an image's voxels sample the PSF of its microscope."""

from collections.abc import Mapping, Sequence
from typing import Any

from lowlight.api.psf.microscopes import parse_wavelength
from lowlight.api.psf.origin import describe_psf
from lowlight.optics.diffraction import Pupil

# Voxels are too coarse above this fraction of the FWHM: most of the flux is then in one voxel along that
# axis. Nyquist's limit is half as large, but most ordinary images exceed it and still deconvolve well.
_MAX_STEP_TO_FWHM_RATIO = 1.0
_RECOMMENDED_STEP_TO_FWHM_RATIO = 0.5


def check_voxel_size(
    settings: Mapping[str, Any], channel_index: int, oversampling: Sequence[float], notes: list[str]
) -> None:
    """Append a message to `notes` for each axis along which the voxels are too coarse for the optics.

    Parameters
    ----------
    settings : mapping
        The name and parameters of a PSF. Only a microscope model is checked.
    channel_index : int
        Selects the wavelengths.
    oversampling : sequence of float
        PSF pixels per image pixel, for YX or ZYX.
    notes : list of str
    """
    if not {"na", "pixel_size"} <= settings.keys():
        return
    optics = describe_psf(settings, channel_index)
    key = "excitation" if "excitation" in optics else "emission"
    na, wavelength = optics["na"], parse_wavelength(optics[key], key)
    if optics["name"] == "two_photon":  # squaring divides the FWHM by √2
        wavelength /= 2**0.5
    axes = [("pixel_size", optics["pixel_size"] * oversampling[-1], "lateral", 0.51 * wavelength / na)]
    if "z_step" in optics and len(oversampling) == 3:
        index = optics["immersion_index"]
        axial_fwhm = Pupil(na, index, index, 0).compute_axial_fwhm(wavelength)
        axial_fwhm = (axial_fwhm**-2 + optics.get("sheet_thickness", float("inf")) ** -2) ** -0.5
        axes.append(("z_step", optics["z_step"] * oversampling[0], "axial", axial_fwhm))
    notes.extend(
        f"The voxels are too coarse for these optics: {name} is {step:.3g} µm, but the {direction} FWHM is "
        f"{fwhm:.2g} µm, so deconvolution can add little {direction} resolution. Check {name} and na, or "
        f"record with a {name} of at most {_RECOMMENDED_STEP_TO_FWHM_RATIO * fwhm:.2g} µm."
        for name, step, direction, fwhm in axes
        if step > _MAX_STEP_TO_FWHM_RATIO * fwhm
    )
