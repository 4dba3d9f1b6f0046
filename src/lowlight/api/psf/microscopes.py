"""PSF models of fluorescence microscopes. Each returns a float32 array with unit sum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict, Unpack

import numpy as np

from lowlight.api.psf.origin import record_parameters
from lowlight.api.psf.validation import MissingOptics, PsfShape, resolve_shape, validate_airy_radius
from lowlight.core.types import Float32Array
from lowlight.core.validation import validate_float, validate_positive
from lowlight.optics.microscope import Microscope
from lowlight.optics.profiles import normalise_psf

# The highest usual NA of air, water and oil objectives, and their index. It is assumed only for a plane.
_IMMERSION_INDICES = ((0.95, 1.0), (1.27, 1.333), (1.5, 1.515))
# In wavelengths RMS. The focus is lost at 0.25, so a larger value is in the wrong unit.
_MAX_WAVEFRONT_ERROR = 1.0
# A Gaussian sheet has 0.2 % of its peak at this many FWHMs from its centre.
_SHEET_EXTENT = 1.5


class PupilOptions(TypedDict, total=False):
    """The keyword arguments that every microscope accepts."""

    spherical_aberration: float
    """The RMS wavefront error in µm (Zernike), in addition to that of an index mismatch. Default: 0."""
    defocus: float
    """The distance in µm along Z of the central plane from the plane of best focus. Default: 0."""
    astigmatism: Sequence[float]
    """The RMS wavefront errors in µm of the Zernike terms in cos 2φ and sin 2φ. Default: (0, 0)."""
    vectorial: bool
    """Whether polarisation is included; False is the scalar model of Gibson and Lanni. Default: True."""


@record_parameters
def widefield(
    na: float,
    emission: float,
    pixel_size: float,
    z_step: float | None = None,
    immersion_index: float | None = None,
    sample_index: float | None = None,
    depth: float = 0.0,
    shape: PsfShape | None = None,
    **options: Unpack[PupilOptions],
) -> Float32Array:
    """A widefield fluorescence microscope, with polarisation and index mismatch, averaged over each pixel.

    Parameters
    ----------
    na : float
        Numerical aperture.
    emission : float
        Wavelength in µm. A value of 100 or more is in nm.
    pixel_size : float
        In µm, in the sample.
    z_step : float, optional
        Distance between planes in µm; Z runs away from the coverslip. Without it, the plane in focus.
    immersion_index : float, optional
        Needed for a volume or a `depth`: air 1, water 1.33, oil 1.515.
    sample_index : float, optional
        That of the immersion by default. A mismatch gives spherical aberration, growing with `depth`.
    depth : float
        Distance of the specimen from the coverslip, in µm. The brightest plane stays in the middle.
    shape : int or tuple of int, optional
        By default it extends 32 axial FWHMs from the focus and contains the defocus cone, up to
        129 x 257 x 257 pixels.
    **options
        `spherical_aberration`, `defocus`, `astigmatism` and `vectorial`; see `PupilOptions`.
    """
    emission = parse_wavelength(emission, "emission")
    microscope = create_microscope(
        na, emission, pixel_size, z_step, immersion_index, sample_index, depth, options
    )
    sizes = resolve_shape(shape, microscope.compute_default_shape(emission))
    return normalise_psf(microscope.compute_widefield_psf(emission, sizes))


@record_parameters
def confocal(
    na: float,
    emission: float,
    excitation: float,
    pixel_size: float,
    z_step: float | None = None,
    immersion_index: float | None = None,
    sample_index: float | None = None,
    depth: float = 0.0,
    pinhole: float = 1.0,
    shape: PsfShape | None = None,
    **options: Unpack[PupilOptions],
) -> Float32Array:
    """A confocal microscope: the excitation, times the fraction of the emission that passes the pinhole.

    Parameters
    ----------
    na, emission, pixel_size, z_step, immersion_index, sample_index, depth, **options
        As for `widefield`.
    excitation : float
        Wavelength of the laser in µm. A value of 100 or more is in nm.
    pinhole : float
        Diameter in Airy units, 1.22 `emission` / `na` in the sample.
    shape : int or tuple of int, optional
        By default it extends 4 axial FWHMs and 4 Airy radii from the centre.
    """
    emission, excitation = parse_wavelength(emission, "emission"), parse_wavelength(excitation, "excitation")
    pinhole = _validate_pinhole(pinhole, 0)
    microscope = create_microscope(
        na, emission, pixel_size, z_step, immersion_index, sample_index, depth, options
    )
    sizes = resolve_shape(shape, microscope.compute_default_shape(emission, is_sectioned=True))
    return normalise_psf(microscope.compute_confocal_psf(emission, excitation, pinhole, sizes))


@record_parameters
def spinning_disk(
    na: float,
    emission: float,
    excitation: float,
    pixel_size: float,
    z_step: float | None = None,
    immersion_index: float | None = None,
    sample_index: float | None = None,
    depth: float = 0.0,
    pinhole: float = 1.0,
    pinhole_spacing: float = 5.0,
    shape: PsfShape | None = None,
    **options: Unpack[PupilOptions],
) -> Float32Array:
    """A spinning-disk microscope: a confocal one whose other pinholes also pass out-of-focus light.

    Parameters
    ----------
    na, emission, excitation, pixel_size, z_step, immersion_index, sample_index, depth, pinhole, **options
        As for `confocal`.
    pinhole_spacing : float
        Distance between pinholes, in pinhole diameters: 5 for pinholes of 50 µm that are 250 µm apart.
    shape : int or tuple of int, optional
        By default that of `widefield`, because the crosstalk does not decrease with defocus.
    """
    emission, excitation = parse_wavelength(emission, "emission"), parse_wavelength(excitation, "excitation")
    pinhole, spacing = (
        _validate_pinhole(pinhole, 0.1),
        validate_float(pinhole_spacing, "pinhole_spacing", 2, 30),
    )
    microscope = create_microscope(
        na, emission, pixel_size, z_step, immersion_index, sample_index, depth, options
    )
    sizes = resolve_shape(shape, microscope.compute_default_shape(emission))
    return normalise_psf(microscope.compute_spinning_disk_psf(emission, excitation, pinhole, spacing, sizes))


@record_parameters
def two_photon(
    na: float,
    excitation: float,
    pixel_size: float,
    z_step: float | None = None,
    immersion_index: float | None = None,
    sample_index: float | None = None,
    depth: float = 0.0,
    shape: PsfShape | None = None,
    **options: Unpack[PupilOptions],
) -> Float32Array:
    """A two-photon microscope without a pinhole: the squared intensity of a laser that fills the pupil.

    Parameters
    ----------
    na, pixel_size, z_step, immersion_index, sample_index, depth, **options
        As for `widefield`. If the laser underfills the pupil, pass the effective `na`.
    excitation : float
        Wavelength of the laser itself in µm, such as 0.92. A value of 100 or more is in nm.
    shape : int or tuple of int, optional
        By default it extends 4 axial FWHMs and 4 Airy radii of the laser from the centre.
    """
    excitation = parse_wavelength(excitation, "excitation")
    microscope = create_microscope(
        na, excitation, pixel_size, z_step, immersion_index, sample_index, depth, options
    )
    sizes = resolve_shape(shape, microscope.compute_default_shape(excitation, is_sectioned=True))
    return normalise_psf(microscope.compute_two_photon_psf(excitation, sizes))


@record_parameters
def light_sheet(
    na: float,
    emission: float,
    sheet_thickness: float,
    pixel_size: float,
    z_step: float | None = None,
    immersion_index: float | None = None,
    sample_index: float | None = None,
    depth: float = 0.0,
    shape: PsfShape | None = None,
    **options: Unpack[PupilOptions],
) -> Float32Array:
    """A light-sheet microscope: the widefield PSF of the detection objective, times a Gaussian sheet.

    Z is the detection axis, so deskew a stage-scanned stack first.

    Parameters
    ----------
    na, emission, pixel_size, z_step, immersion_index, sample_index, depth, **options
        Those of the detection objective, as for `widefield`.
    sheet_thickness : float
        Full width at half maximum of the sheet's intensity, in µm: about 0.5 λ / NA of the illumination.
    shape : int or tuple of int, optional
        By default it extends 1.5 times `sheet_thickness` from the focus, and contains the defocus cone.
    """
    emission = parse_wavelength(emission, "emission")
    thickness = validate_float(sheet_thickness, "sheet_thickness", 0.1, 100)
    microscope = create_microscope(
        na, emission, pixel_size, z_step, immersion_index, sample_index, depth, options
    )
    default_shape = microscope.compute_default_shape(emission, max_half_depth=_SHEET_EXTENT * thickness)
    sizes = resolve_shape(shape, default_shape)
    return normalise_psf(microscope.compute_light_sheet_psf(emission, thickness, sizes))


def parse_wavelength(value: float, name: str) -> float:
    """Return a wavelength in µm from one in µm or nm."""
    wavelength = validate_positive(value, name)
    wavelength = wavelength / 1000 if wavelength >= 100 else wavelength
    if not 0.1 <= wavelength <= 5:
        raise ValueError(f"{name} must be a wavelength of light in µm or nm, such as 0.52, not {value}")
    return wavelength


def _validate_pinhole(pinhole: float, minimum: float) -> float:
    pinhole = validate_positive(pinhole, "pinhole", allow_zero=True)
    if not minimum <= pinhole <= 15:
        raise ValueError(
            f"pinhole must be from {minimum} to 15 Airy units, not {pinhole}; check that it is not in µm"
        )
    return pinhole


def _apply_pupil_options(microscope: Microscope, wavelength: float, options: PupilOptions) -> Microscope:
    """Validate `options`, and return `microscope` with them."""
    if unknown_names := sorted(options.keys() - PupilOptions.__optional_keys__):
        raise TypeError(f"a microscope's psf has no parameter {unknown_names[0]!r}")
    astigmatism, is_vectorial = options.get("astigmatism", (0, 0)), options.get("vectorial", True)
    if np.shape(astigmatism) != (2,):
        raise ValueError(f"astigmatism must be two numbers, for cos 2φ and sin 2φ, not {astigmatism!r}")
    if is_vectorial not in (True, False):
        raise ValueError(f"vectorial must be True or False, not {is_vectorial!r}")
    limit = _MAX_WAVEFRONT_ERROR * wavelength
    cosine_term, sine_term = (validate_float(term, "astigmatism", -limit, limit) for term in astigmatism)
    spherical = validate_float(options.get("spherical_aberration", 0), "spherical_aberration", -limit, limit)
    return replace(
        microscope,
        spherical_aberration=spherical,
        defocus=validate_float(options.get("defocus", 0), "defocus", -500, 500),
        astigmatism=(cosine_term, sine_term),
        is_vectorial=bool(is_vectorial),
    )


def create_microscope(
    na: float,
    wavelength: float,
    pixel_size: float,
    z_step: float | None,
    immersion_index: float | None,
    sample_index: float | None,
    depth: float,
    options: PupilOptions,
) -> Microscope:
    """Validate the arguments that all microscopes share, and apply their defaults."""
    na, depth = validate_positive(na, "na"), validate_positive(depth, "depth", allow_zero=True)
    if immersion_index is None:
        if z_step is not None or depth:
            raise MissingOptics(["immersion_index"])
        immersion_index = next((index for limit, index in _IMMERSION_INDICES if na <= limit), max(na, 1.78))
    immersion_index = validate_positive(immersion_index, "immersion_index")
    sample_index = (
        immersion_index if sample_index is None else validate_positive(sample_index, "sample_index")
    )
    if na > min(immersion_index, 2):
        raise ValueError(f"na must be below immersion_index (air 1, water 1.33, oil 1.515), not {na}")
    for name, refractive_index in (("immersion_index", immersion_index), ("sample_index", sample_index)):
        if not 1 <= refractive_index <= 2.5:
            raise ValueError(f"{name} must be a refractive index from 1 to 2.5, not {refractive_index}")
    z_step = None if z_step is None else validate_positive(z_step, "z_step")
    max_z_step = 20 * wavelength * immersion_index / na**2
    for name, length, max_length in (("z_step", z_step or 0, max_z_step), ("depth", depth, 500)):
        if length > max_length:
            raise ValueError(
                f"{name} must be at most {max_length:.3g} µm, not {length}; check that it is not in nm"
            )
    pixel_size = validate_positive(pixel_size, "pixel_size")
    microscope = Microscope(na, immersion_index, sample_index, depth, pixel_size, z_step)
    microscope = _apply_pupil_options(microscope, wavelength, options)
    validate_airy_radius(
        microscope.compute_airy_radius(wavelength), "pixel_size is in µm in the sample, after magnification"
    )
    return microscope
