"""Point spread functions: models, averages of beads or stars, and the validation of every PSF.

A PSF's centre is index ``size // 2`` of each axis, and its scale does not matter.
"""

from lowlight.api.psf.estimation import estimate
from lowlight.api.psf.estimation_optics import compute_depth_field
from lowlight.api.psf.measured import from_beads, from_stars
from lowlight.api.psf.metadata import model, optics_of
from lowlight.api.psf.microscopes import confocal, light_sheet, spinning_disk, two_photon, widefield
from lowlight.api.psf.models import airy, box, gaussian, moffat
from lowlight.api.psf.preparation import is_volume, prepare
from lowlight.api.psf.validation import MissingOptics
from lowlight.optics.psf_field import PSFField

__all__ = [
    "MissingOptics", "PSFField", "airy", "box", "compute_depth_field", "confocal", "estimate", "from_beads",
    "from_stars", "gaussian", "is_volume", "light_sheet", "model", "moffat", "optics_of", "prepare",
    "spinning_disk", "two_photon", "widefield",
]  # fmt: skip
