"""The Denoise widget."""

from lowlight.core.registry import DENOISERS
from lowlight.plugin.widgets.restoration import RestorationWidget


class DenoiseWidget(RestorationWidget):
    """Remove shot noise and read noise."""

    operation = "denoise"
    progress_verb = "Denoising"
    methods = DENOISERS
    unnamed_axis_advice = "Type Z if they are depth, or T if time: neighbouring planes are then used"
