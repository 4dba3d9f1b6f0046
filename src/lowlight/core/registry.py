"""Methods and PSF models by name. Front ends list them without importing an implementation, or NumPy."""

from dataclasses import dataclass
from pkgutil import resolve_name


@dataclass(frozen=True)
class MethodEntry:
    """A method's class, as ``module:Class`` relative to this package, and a one-line description."""

    class_path: str
    summary: str

    def load_class(self) -> type:
        """Import and return the method's class."""
        method_class: type = resolve_name(f"lowlight.{self.class_path}")
        return method_class


DENOISERS = {
    "auto": MethodEntry(
        "denoising.auto:AutoDenoiser", "The best result with no tuning; uses neighbouring planes."
    ),
    "bm3d": MethodEntry("denoising.bm3d:Bm3dDenoiser", "Anscombe transform and BM3D, plane by plane."),
    "ksvd": MethodEntry(
        "denoising.ksvd:KsvdDenoiser", "Anscombe transform and a dictionary learned from the image."
    ),
}

DECONVOLVERS = {
    "auto": MethodEntry("deconvolution.methods.auto:AutoDeconvolver", "The best result with no tuning."),
    "richardson_lucy": MethodEntry(
        "deconvolution.methods.richardson_lucy:RichardsonLucy", "Accelerated Richardson-Lucy."
    ),
    "richardson_lucy_tv": MethodEntry(
        "deconvolution.methods.richardson_lucy:RichardsonLucyTv", "Richardson-Lucy with total variation."
    ),
    "tv": MethodEntry(
        "deconvolution.methods.regularised:TotalVariation",
        "Total variation prior, for flat regions with sharp edges.",
    ),
    "framelet": MethodEntry(
        "deconvolution.methods.regularised:Framelet", "Framelet prior, for piecewise smooth scenes."
    ),
    "tv_dictionary": MethodEntry(
        "deconvolution.methods.dictionary:TvDictionary", "Total variation and a learned dictionary."
    ),
    "framelet_dictionary": MethodEntry(
        "deconvolution.methods.dictionary:FrameletDictionary", "Framelet prior and a learned dictionary."
    ),
}

DICTIONARY_METHODS = ("ksvd", "tv_dictionary", "framelet_dictionary")
"""The methods that learn, record and accept a dictionary."""

ESTIMATORS = {
    "auto": "The most accurate estimator that the input allows.",
    "blind": "One image: block DCT of the flattest regions, with the correlation between pixels.",
    "foi": "One image: level sets of a wavelet approximation, allowing for clipping.",
    "cnn": "One image in [0, 1]: a small convolutional network.",
    "temporal": "Repeated frames: differences of neighbours, robust to motion and bleaching.",
    "variance": "With a reference: least squares on the squared residual.",
    "cumulant": "With a reference: the second and third cumulants.",
    "ml": "With a reference: exact maximum likelihood.",
}

INVERSES = {
    "exact": "Unbiased at any count, from a table.",
    "closed_form": "A formula close to the exact inverse, never below zero photons.",
    "asymptotic": "Unbiased above about 4 photons.",
    "algebraic": "The inverse of the transform itself; biased low after denoising.",
}

_MICROSCOPE_PARAMETERS = ("pixel_size", "z_step", "immersion_index", "sample_index", "depth")

PSF_MODELS: dict[str, tuple[str, tuple[str, ...]]] = {
    "gaussian": ("A Gaussian of a given sigma.", ("sigma",)),
    "box": ("A uniform square.", ("size",)),
    "moffat": ("A star seen through the atmosphere.", ("fwhm", "beta")),
    "airy": ("Diffraction at a circular aperture.", ("radius", "obscuration")),
    "widefield": ("A widefield fluorescence microscope.", ("na", "emission", *_MICROSCOPE_PARAMETERS)),
    "confocal": (
        "A confocal microscope.",
        ("na", "emission", "excitation", *_MICROSCOPE_PARAMETERS, "pinhole"),
    ),
    "spinning_disk": (
        "A spinning-disk confocal microscope.",
        ("na", "emission", "excitation", *_MICROSCOPE_PARAMETERS, "pinhole", "pinhole_spacing"),
    ),
    "two_photon": ("A two-photon microscope.", ("na", "excitation", *_MICROSCOPE_PARAMETERS)),
    "light_sheet": (
        "A light-sheet microscope.",
        ("na", "emission", "sheet_thickness", *_MICROSCOPE_PARAMETERS),
    ),
}
"""Each model's summary and parameters."""

PSF_PARAMETERS: dict[str, tuple[str, str]] = {
    "sigma": ("pixels", "standard deviation"),
    "size": ("pixels", "length of a side"),
    "fwhm": ("pixels", "full width at half maximum"),
    "beta": ("", "exponent of the wings; smaller is broader"),
    "radius": ("pixels", "radius of the first dark ring of the clear aperture"),
    "obscuration": ("", "fraction of the aperture's diameter that is blocked"),
    "na": ("", "numerical aperture of the objective"),
    "emission": ("µm", "emission wavelength"),
    "excitation": ("µm", "excitation wavelength"),
    "pixel_size": ("µm", "width of a pixel in the sample"),
    "z_step": ("µm", "distance between planes"),
    "immersion_index": ("", "refractive index of the immersion: air 1, water 1.33, oil 1.515"),
    "sample_index": ("", "refractive index of the sample"),
    "depth": ("µm", "distance of the specimen from the coverslip"),
    "pinhole": ("Airy units", "diameter of the pinhole"),
    "pinhole_spacing": ("pinhole diameters", "distance between the pinholes of a spinning disk"),
    "sheet_thickness": ("µm", "full width at half maximum of the light sheet"),
}
"""Each parameter's unit and meaning."""
