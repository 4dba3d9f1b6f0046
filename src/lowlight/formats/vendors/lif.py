"""Leica LIF, through liffile. Each series, and each tile of a mosaic, is one image."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element

from liffile import LifFile, LifImage

from lowlight.core.types import Array, ArraySource, Window
from lowlight.formats.acquisition import Channel, Objective, build_metadata
from lowlight.formats.image_entry import ImageEntry, make_axes_unique
from lowlight.formats.input_file import InputFile, ReopeningStream, create_truncation_error
from lowlight.formats.limits import validate_declared_shape, validate_decoded_size
from lowlight.formats.raw import RawSource
from lowlight.formats.units import (
    AxisStep,
    parse_coordinate,
    parse_float,
    parse_positive_float,
    parse_signed_step,
)
from lowlight.formats.vendors.frames import FrameSource, LibraryFile
from lowlight.formats.views import select_image

_AXES_BY_DIMENSION_ID = {"1": "X", "2": "Y", "3": "Z", "4": "T"}
_COLOURS = {
    "red": "FF0000", "green": "00FF00", "blue": "0000FF", "cyan": "00FFFF",
    "magenta": "FF00FF", "yellow": "FFFF00", "gray": "FFFFFF",
}  # fmt: skip
# A laser above this wavelength, in nm, that is longer than the detected band excites by two photons.
_MIN_MULTIPHOTON_WAVELENGTH = 680


def _open_file(file: InputFile) -> LifFile:
    return LifFile(ReopeningStream.open_buffered(file))


@dataclass(frozen=True, eq=False)
class _ColourFrameReader:
    """liffile removes the padding of a colour frame's rows, and reorders its samples from BGR."""

    library_file: LibraryFile[LifFile]
    image_index: int

    def __call__(self, index: tuple[int, ...], window: Window) -> Array:
        def read_frame(file: LifFile) -> Array:
            return file.images[self.image_index].frames[index or 0]

        return self.library_file.read_cached_frame((self.image_index, index), read_frame)[window]


def read_entries(path: Path) -> list[ImageEntry]:
    library_file = LibraryFile(InputFile(path), _open_file)
    entries, skipped_names = [], []
    with library_file.acquire_handle() as file:
        for index, image in enumerate(file.images):
            if isinstance(image, LifImage) and "X" in image.sizes and len(image.sizes) > 1:
                entries += _create_entries(library_file, index, image)
            else:
                skipped_names.append(image.name)
    if not skipped_names:
        return entries
    note = f"{len(skipped_names)} FLIM series or point scans were skipped, such as {skipped_names[0]}."
    return [replace(entry, notes=(*entry.notes, note)) for entry in entries]


def _create_entries(library_file: LibraryFile[LifFile], index: int, image: LifImage) -> list[ImageEntry]:
    file, element, block = library_file.file, image.xml_element, image.memory_block
    validate_declared_shape(file.path, image.shape)
    error = None
    if block.size < image.nbytes or block.offset + block.size > file.size:
        error = create_truncation_error(file.path, f"the pixels of {image.path} are missing")
    stored: ArraySource = RawSource(file, block.offset, image.shape, image.dtype)
    if "S" in image.sizes:
        validate_decoded_size(file.path, math.prod(image.shape[-3:]) * image.itemsize)
        stored = FrameSource(_ColourFrameReader(library_file, index), image.shape, stored.dtype, 3)
    steps: dict[str, AxisStep | None] = {}
    origins: dict[str, float | None] = {}
    for dimension in element.iterfind("Data/Image/ImageDescription/Dimensions/DimensionDescription"):
        count, unit = int(dimension.get("NumberOfElements", 1)), dimension.get("Unit")
        if (axis := _AXES_BY_DIMENSION_ID.get(dimension.get("DimID", ""))) and count > 1:
            steps[axis] = parse_signed_step((parse_float(dimension.get("Length")) or 0) / (count - 1), unit)
            origins[axis] = parse_coordinate(dimension.get("Origin"), unit)
    letters, notes = "".join({"λ": "E", "Λ": "W"}.get(dim, dim[0]) for dim in image.dims), []
    if "Y" not in letters:  # an XZ or XT scan
        row_axis = letters.replace("C", "").replace("S", "")[-2:-1] or "C"
        letters, steps["Y"] = letters.replace(row_axis, "Y"), steps.get("Z") if row_axis == "Z" else None
        notes.append(f"The rows of this scan are {row_axis}, and are labelled Y.")

    settings = _find_settings(element)
    channels = _parse_channels(element, image.sizes.get("C", 1))
    if "λ" in image.sizes:  # the settings hold only the last wavelength of a sweep
        channels = [
            replace(channel, emission_nm=None, excitation_nm=None, pinhole=None) for channel in channels
        ]
    if "Λ" in image.sizes:
        channels = [replace(channel, excitation_nm=None) for channel in channels]
    objective = Objective(
        name=settings.get("ObjectiveName") or settings.get("Objective"),
        na=settings.get("NumericalAperture"),
        magnification=settings.get("Magnification"),
        immersion=settings.get("Immersion"),
        immersion_index=settings.get("RefractionIndex"),
    )
    tiles = element.findall("Data/Image/Attachment[@Name='TileScanInfo']/Tile")
    entries = []
    for tile_index in range(image.sizes.get("M", 1)):
        source, axes = select_image(stored, make_axes_unique(letters), {"M": tile_index})
        tile = tiles[tile_index].attrib if tile_index < len(tiles) else {}
        position = {
            axis: parse_coordinate(tile.get(f"Pos{axis}", settings.get(f"StagePos{axis}")), "m")
            for axis in "YX"
        }
        position["Z"] = origins.get("Z", parse_coordinate(settings.get("ZPosition"), "m"))
        entries.append(
            ImageEntry(
                name=f"{image.path} tile {tile_index}" if "M" in image.sizes else image.path,
                levels=[source],
                axes=axes,
                files=(file,),
                steps=steps,
                metadata=build_metadata("the LIF metadata", channels, objective, position),
                notes=tuple(notes),
                error=error,
            )
        )
    return entries


def _find_settings(element: Element) -> dict[str, str]:
    """Return the settings of LAS X, or the list of records of its predecessor."""
    for name in ("ATLConfocalSettingDefinition", "ATLCameraSettingDefinition"):
        if (settings := element.find(f"Data/Image/Attachment/{name}")) is not None:
            return settings.attrib
    records = element.iterfind("Data/Image//FilterSettingRecord")
    return {record.get("Attribute", ""): record.get("Variant", "") for record in records}


def _parse_channels(element: Element, channel_count: int) -> list[Channel]:
    descriptions = element.findall("Data/Image/ImageDescription/Channels/ChannelDescription")
    if len(descriptions) != channel_count:
        return []
    # A sequential scan has one setting per pass. Channels are the active detectors of each pass in turn.
    scans = element.findall("Data/Image//LDM_Block_Sequential_List/ATLConfocalSettingDefinition")
    main_scans = element.findall("Data/Image/Attachment/ATLConfocalSettingDefinition")
    candidates = [
        *(
            [channel for scan in group for channel in _parse_detectors(scan, main_scans)]
            for group in (scans, main_scans)
        ),
        [
            Channel(
                name=item.get("UserDefName"), emission_nm=item.get("EmissionWavelength"), mode="WideField"
            )
            for item in element.iterfind(
                "Data/Image/Attachment/ATLCameraSettingDefinition//WideFieldChannelInfo"
            )
        ],
        [Channel(mode="LaserScanningConfocalMicroscopy" if main_scans else None)] * channel_count,
    ]
    channels = next(candidate for candidate in candidates if len(candidate) == channel_count)
    scalings = element.findall("Data/Image/Attachment/ChannelScalingInfo")
    for index, description in enumerate(descriptions):
        limits, maximum = None, parse_positive_float(description.get("Max"))
        if maximum and len(scalings) == channel_count:
            limits = [
                maximum * (parse_float(scalings[index].get(key)) or 0) for key in ("BlackValue", "WhiteValue")
            ]
        colour = _COLOURS.get(description.get("LUTName", "").lower())
        channels[index] = replace(channels[index], colour=colour, display_range=limits)
    return channels


def _parse_detectors(scan: Element, main_scans: list[Element]) -> list[Channel]:
    """Return a channel per active detector. Its emission is the centre of the detected band."""
    bands = {
        band.get("Channel"): band for item in (*main_scans, scan) for band in item.iterfind(".//MultiBand")
    }
    settings = {key: value for item in (*main_scans, scan) for key, value in item.attrib.items()}
    lines = [
        line
        for line in scan.iterfind(".//LaserLineSetting")
        if parse_positive_float(line.get("IntensityDev"))
    ]
    lasers = [parse_float(line.get("LaserLine")) or 0 for line in lines]
    pinhole, pinhole_wavelength, pinhole_metres = (
        parse_positive_float(settings.get(key))
        for key in ("PinholeAiry", "EmissionWavelengthForPinholeAiryCalculation", "Pinhole")
    )
    channels = []
    for detector in scan.iterfind(".//Detector[@IsActive='1']"):
        band = bands.get(detector.get("Channel"), Element("MultiBand"))
        low, high = (parse_positive_float(band.get(key)) for key in ("LeftWorld", "RightWorld"))
        if not low or not high:  # transmitted light, or a detector behind a fixed filter
            channels.append(Channel(name=detector.get("Name")))
            continue
        emission = (low + high) / 2
        excitation = max((laser for laser in lasers if laser < emission), default=None)
        is_multiphoton = not excitation and max(lasers, default=0) > _MIN_MULTIPHOTON_WAVELENGTH
        channels.append(
            Channel(
                name=band.get("DyeName", "").removeprefix("Leica/") or detector.get("Name"),
                emission_nm=emission,
                excitation_nm=max(lasers) if is_multiphoton else excitation,
                pinhole=pinhole and pinhole * (pinhole_wavelength or emission) / emission,
                pinhole_um=pinhole_metres and 1e6 * pinhole_metres,
                mode="MultiPhotonMicroscopy" if is_multiphoton else "LaserScanningConfocalMicroscopy",
            )
        )
    return channels
