"""Drawing of images: a plane, a defect map, a PSF with its FWHM map, and the atoms of a dictionary."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm, to_rgb
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from lowlight.core.stack import ImageLike, Stack
from lowlight.core.types import Array
from lowlight.tiling.defect_settings import DEFECT_BITS

if TYPE_CHECKING:
    from lowlight.optics.psf_field import PSFField
    from lowlight.sparse.dictionary import Dictionary


def escape_text(text: object) -> str:
    """Replace unprintable characters in `text`, and escape the dollar signs that would start mathtext."""
    return "".join(char if char.isprintable() else "?" for char in str(text)).replace("$", r"\$")


def compute_display_range(plane: ArrayLike) -> tuple[float, float]:
    """Compute contrast limits that show faint structure and are robust to hot pixels and bright stars.

    Parameters
    ----------
    plane : array_like
        Pixels of any shape. Non-finite values are ignored.

    Returns
    -------
    low, high : float
        In the units of `plane`, with ``low < high``.
    """
    values = np.asarray(plane, float)
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 1.0
    low, lower_quantile, median, high = np.percentile(values, [0.5, 16, 50, 99.7])
    if lower_quantile < median:  # exclude overscan and padding, over 4 sigmas below the background
        low = max(low, median - 4 * (median - lower_quantile))
    if low == high:  # a constant field with a few counts
        low, high = values.min(), values.max()
    return float(low), float(high if high > low else low + (abs(low) or 1))


def draw_image(
    ax: Axes,
    plane: ArrayLike,
    title: str = "",
    limits: tuple[float, float] | None = None,
    is_bottom_up: bool = False,
    colormap: str = "magma",
    gamma: float = 0.7,
) -> None:
    """Draw a plane, without ticks or a frame.

    Parameters
    ----------
    ax : Axes
    plane : array_like, shape (rows, columns)
    title : str
    limits : tuple of float, optional
        The contrast limits in the units of `plane`; by default from `compute_display_range`.
    is_bottom_up : bool
        Whether the first row is at the bottom, as in FITS.
    colormap : str
        The name of a matplotlib colormap.
    gamma : float
        The exponent applied to the normalised values.
    """
    low, high = limits or compute_display_range(plane)
    # Normalise here: matplotlib loses precision on very small values, such as a flux in erg.
    normalised = np.clip((np.asarray(plane, float) - low) / (high - low), 0, 1)
    ax.imshow(normalised, colormap, PowerNorm(gamma, 0, 1), origin="lower" if is_bottom_up else "upper")
    ax.set_title(escape_text(title), fontsize="medium")
    ax.set_axis_off()


def draw_psf(
    figure: Figure | SubFigure,
    kernel: ImageLike,
    scale: Sequence[float] | None = None,
    is_bottom_up: bool = False,
) -> None:
    """Draw the central XY section of a PSF, and the XZ section if it is 3-D.

    A square-root stretch makes the wings visible.

    Parameters
    ----------
    figure : Figure or SubFigure
        Receives one Axes per section.
    kernel : array_like or Stack, shape (rows, columns) or (depth, rows, columns)
    scale : sequence of float, optional
        The step along each axis, in any one unit; by default that of a Stack, or 1.
    is_bottom_up : bool
        Whether the first row is at the bottom, as in FITS.
    """
    if isinstance(kernel, Stack):
        scale = scale or kernel.scale
        kernel = kernel.data
    volume = np.asarray(kernel, float)
    volume = volume.reshape((1, *volume.shape)[-3:])
    depth, row_count, _ = volume.shape
    step_z, step_y, step_x = (1, 1, 1, *(scale or ()))[-3:]
    sections = [("PSF, XY", volume[depth // 2], step_y), ("PSF, XZ", volume[:, row_count // 2], step_z)]
    section_axes = figure.subplots(1, min(depth, 2), squeeze=False)[0]
    for ax, (title, plane, row_step) in zip(section_axes, sections, strict=False):
        draw_image(ax, plane, title, (0, float(volume.max()) or 1), is_bottom_up, gamma=0.5)
        ax.set_aspect(row_step / step_x)


def draw_fwhm_map(ax: Axes, field: PSFField, is_bottom_up: bool = False, pixel_pitch: int = 1) -> None:
    """Draw the lateral FWHM at the nodes of `field`: in the central XY plane, or in XZ if Y has one node.

    Parameters
    ----------
    ax : Axes
    field : PSFField
    is_bottom_up : bool
        Whether the first row is at the bottom, as in FITS.
    pixel_pitch : int
        The image's pixels per lateral pixel of `field`: the period of a colour mosaic.
    """
    fwhms = pixel_pitch * field.compute_fwhm_map()
    row_axis, rows, columns = "Y", *(pixel_pitch * nodes for nodes in field.positions[-2:])
    if field.ndim == 3 and len(rows) == 1:
        fwhms, row_axis, rows = fwhms[:, 0], "Z", field.positions[0]
    elif field.ndim == 3:
        fwhms = fwhms[len(fwhms) // 2]
    image = ax.imshow(fwhms, "viridis", origin="lower" if is_bottom_up else "upper", aspect="auto")
    ax.set_xticks(range(len(columns)), [f"{position:.0f}" for position in columns])
    ax.set_yticks(range(len(rows)), [f"{position:.0f}" for position in rows])
    ax.set(xlabel="X of the node", ylabel=f"{row_axis} of the node")
    ax.set_title("FWHM of the PSF, in pixels", fontsize="medium")
    ax.figure.colorbar(image, ax.inset_axes((1.02, 0, 0.04, 1)))


def draw_defect_map(ax: Axes, defect_map: Array, is_bottom_up: bool = False) -> None:
    """Draw the corrected pixels, with one colour per kind. Isolated pixels are enlarged to be visible.

    Parameters
    ----------
    ax : Axes
    defect_map : ndarray of uint8, shape (rows, columns)
        One bit per kind, as in `Defects.bits`.
    is_bottom_up : bool
        Whether the first row is at the bottom, as in FITS.
    """
    from scipy import ndimage

    masks = {
        f"C{index}": (kind, defect_map & bit != 0) for index, (kind, bit) in enumerate(DEFECT_BITS.items())
    }
    colours, patches = np.zeros((*defect_map.shape, 3)), []
    # The rarest kind is drawn last, over those that cover whole rows or planes.
    for colour, (kind, mask) in sorted(masks.items(), key=lambda item: -item[1][1].sum()):
        if mask.any():
            colours[ndimage.maximum_filter(mask, 1 + 2 * (max(mask.shape) > 128))] = to_rgb(colour)
            patches.append(Patch(color=colour, label=f"{kind.replace('_', ' ')}: {mask.sum():,} px"))
    ax.imshow(colours, origin="lower" if is_bottom_up else "upper", interpolation="nearest")
    if patches:
        ax.legend(handles=patches, loc="upper left", fontsize="small")
    ax.set_title(
        "corrected defects" if patches else "corrected defects: none in this crop", fontsize="medium"
    )
    ax.set_axis_off()


def draw_atoms(ax: Axes, dictionary: Dictionary) -> None:
    """Draw the atoms of a dictionary as a mosaic.

    Parameters
    ----------
    ax : Axes
    dictionary : Dictionary
    """
    draw_image(ax, dictionary.render_mosaic(), f"{len(dictionary)} atoms", (0, 1), colormap="gray", gamma=1)
    ax.images[-1].set_interpolation("nearest")
