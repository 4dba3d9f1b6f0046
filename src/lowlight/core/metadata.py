"""The keys of `Stack.metadata` that Lowlight reads and writes. Any other key is passed through."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from lowlight.core.provenance import Record


class Optics(TypedDict, total=False):
    """The optics that a file states. Lists have one entry per channel, None where it is unknown."""

    na: float
    immersion_index: float
    sample_index: float
    immersion: str
    """``"oil"``, ``"water"``, ``"glycerol"``, ``"silicone"`` or ``"air"``."""
    objective: str
    magnification: float
    modality: str
    """Such as ``"widefield"``, ``"confocal"``, ``"spinning_disk"``, ``"two_photon"`` or ``"light_sheet"``."""
    acquisition_mode: list[str | None]
    """The values of OME's ``AcquisitionMode``."""
    emission: list[float | None]
    """In µm."""
    excitation: list[float | None]
    """In µm."""
    pinhole: list[float | None]
    """In Airy units."""
    pinhole_um: list[float | None]
    """The physical diameter. Its size in the specimen also depends on the magnification of the scan head."""


class Affine(TypedDict):
    """A transformation that is applied after the scale and the position."""

    axes: str
    matrix: list[list[float]]
    """Homogeneous: one row and one column per letter of `axes`, and one more."""


class Plate(TypedDict):
    """The layout of a multi-well plate, including its empty rows and columns."""

    name: str
    rows: list[str]
    columns: list[str]


class Well(TypedDict):
    """The location of an image on a plate."""

    row: str
    column: str
    field: int
    plate: NotRequired[Plate]


class FitsLayout(TypedDict):
    """The position of a science image among the HDUs of its file, which `write_all` repeats."""

    hdu_index: int
    has_error_extension: bool
    other_names: list[str]
    """The names of the HDUs that are not science images."""


class Metadata(TypedDict, total=False):
    """What is known about a `Stack` besides its axes, scale and units."""

    lowlight: Record
    """The version, operation and settings that produced the pixels."""
    channel_names: list[str]
    channel_colours: list[str | None]
    """RRGGBB in hexadecimal."""
    channel_luts: list[str | None]
    """256 red, 256 green and 256 blue bytes in hexadecimal; None for a linear ramp to the colour."""
    display_ranges: list[list[float] | None]
    """The pixel values that are displayed as black and at full brightness."""
    position: dict[str, float]
    """The coordinate of the first pixel by axis letter, in the unit of that axis."""
    affine: Affine
    image_name: str
    image_index: int
    """The index of the image among the contents of its file."""
    well: Well
    cfa_pattern: str
    """The square repeat unit of a colour filter array in row-major order, such as ``"RGGB"``."""
    optics: Optics
    fits_header: str
    fits_tables: str
    """The tables that the WCS of `fits_header` refers to, as FITS extensions in base64."""
    fits_layout: FitsLayout
    header_gain: float
    """The gain that the file states, in e⁻/ADU."""
    axes_source: str
    """A description of where the axes came from."""
    notes: Sequence[str]
    """Messages for the user."""
    files: Sequence[str]
    """The files that hold the image."""
    axes: str
    """The axes of a napari layer."""
    noise_models: Sequence[object]
    """The `NoiseModel` of each channel of a napari layer, or its dict."""
