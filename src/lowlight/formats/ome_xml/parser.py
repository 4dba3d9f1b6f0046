"""Parsing of OME-XML."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element

from lowlight.core.metadata import Metadata, Plate, Well
from lowlight.formats.acquisition import Channel, Objective, build_metadata, format_row_name
from lowlight.formats.limits import validate_declared_shape, validate_plane_count
from lowlight.formats.units import AxisStep, parse_coordinate, parse_float, parse_step

EMBEDDED_NAMESPACE = "lowlight"
"""The namespace of the CommentAnnotation that holds the embedded JSON."""
UNCALIBRATED_UNIT = "reference frame"

_MAX_PLATE_SIDE = 1000


class OmeDocument:
    """An OME element, with the references between its parts indexed once."""

    def __init__(self, root: Element):
        self.images = root.findall("{*}Image")
        self._objectives = {item.get("ID"): item for item in root.iterfind("{*}Instrument/{*}Objective")}
        comments = root.iterfind(f".//{{*}}CommentAnnotation[@Namespace='{EMBEDDED_NAMESPACE}']")
        self._embedded_json = {item.get("ID"): item.findtext("{*}Value") for item in comments}
        self._wells = {key: well for plate in root.iterfind("{*}Plate") for key, well in _parse_wells(plate)}

    def parse_metadata(self, image: Element) -> Metadata:
        channels = list(map(_parse_channel, image.iterfind("{*}Pixels/{*}Channel")))
        metadata = build_metadata(
            "the OME metadata", channels, self._parse_objective(image), _parse_position(image)
        )
        if well := self._wells.get(image.get("ID", "")):
            metadata["well"] = well
        return metadata

    def find_embedded_json(self, image: Element) -> str | None:
        keys = [reference.get("ID") for reference in image.iterfind("{*}AnnotationRef")]
        keys += self._embedded_json if len(self.images) == 1 else ()
        return next(filter(None, map(self._embedded_json.get, keys)), None)

    def _parse_objective(self, image: Element) -> Objective:
        element = image.find("{*}ObjectiveSettings")
        settings = {} if element is None else element.attrib
        objective = self._objectives.get(settings.get("ID"))
        if objective is None and len(self._objectives) == 1:
            (objective,) = self._objectives.values()
        fields = {} if objective is None else objective.attrib
        # Medium is the immersion in use. Immersion is the one that the objective was designed for.
        medium = settings.get("Medium", "Other")
        return Objective(
            name=fields.get("Model"),
            na=fields.get("LensNA"),
            magnification=fields.get("NominalMagnification") or fields.get("CalibratedMagnification"),
            immersion=fields.get("Immersion") if medium == "Other" else medium,
            immersion_index=settings.get("RefractiveIndex"),
        )


def validate_sizes(root: Element, path: Path) -> None:
    """Raise for sizes beyond the limits. tifffile would allocate a list entry for each declared plane."""
    plane_count = 0
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        shape = [int(parse_float(pixels.get(f"Size{axis}")) or 1) for axis in "TCZYX"]
        validate_declared_shape(path, shape)
        counts = [parse_float(data.get("PlaneCount")) or 0 for data in pixels.iterfind("{*}TiffData")]
        plane_count += max(math.prod(shape[:3]), int(sum(counts)))
    validate_plane_count(path, plane_count)


def parse_steps(image: Element) -> dict[str, AxisStep | None]:
    """Return the calibration of an Image element."""
    if (pixels := image.find("{*}Pixels")) is None:
        return {}
    steps = {axis: _parse_quantity(pixels, f"PhysicalSize{axis}", "µm") for axis in "XYZ"}
    steps["T"] = _parse_quantity(pixels, "TimeIncrement", "s") or _compute_frame_interval(pixels)
    return steps


def has_external_planes(root: Element, path: Path) -> bool:
    """Return whether the document `root`, which is stored in `path`, refers to planes in another file."""
    references = root.findall(".//{*}TiffData/{*}UUID")
    # A document without a UUID identifies its own file by name.
    own_uuid = root.get("UUID") or next(
        (item.text for item in references if item.get("FileName", "").lower() == path.name.lower()), None
    )
    return any(_normalise_uuid(item.text) != _normalise_uuid(own_uuid) for item in references)


def _normalise_uuid(uuid: str | None) -> str:
    return (uuid or "").strip().lower()


def _parse_quantity(element: Element, attribute: str, default_unit: str) -> AxisStep | None:
    return parse_step(element.get(attribute), element.get(f"{attribute}Unit", default_unit))


def _parse_channel(element: Element) -> Channel:
    emission, excitation = (
        _parse_quantity(element, f"{kind}Wavelength", "nm") for kind in ("Emission", "Excitation")
    )
    pinhole, rgba = _parse_quantity(element, "PinholeSize", "µm"), parse_float(element.get("Color"))
    return Channel(
        name=element.get("Name") or element.get("Fluor"),
        colour=None if rgba is None else f"{int(rgba) >> 8 & 0xFFFFFF:06X}",
        emission_nm=emission and round(1000 * emission.size, 6),
        excitation_nm=excitation and round(1000 * excitation.size, 6),
        pinhole_um=pinhole and pinhole.size,
        mode=element.get("AcquisitionMode"),
    )


def _get_plane_index(plane: Element) -> tuple[float, ...]:
    return tuple(parse_float(plane.get(f"The{axis}")) or 0 for axis in "TZC")


def _parse_position(image: Element) -> dict[str, float | None]:
    """Return the position of the first plane, or else that of the stage label."""
    position = {}
    for axis in "ZYX":
        attribute = f"Position{axis}"
        element = min(
            image.iterfind(f"{{*}}Pixels/{{*}}Plane[@{attribute}]"), key=_get_plane_index, default=None
        )
        if element is None:
            element, attribute = image.find("{*}StageLabel"), axis
        if element is not None:
            unit = element.get(f"{attribute}Unit", UNCALIBRATED_UNIT)
            # Acquisition programs omit the unit of a stage position, which is in µm.
            position[axis] = parse_coordinate(
                element.get(attribute), "µm" if unit == UNCALIBRATED_UNIT else unit
            )
    return position


def _compute_frame_interval(pixels: Element) -> AxisStep | None:
    """Return the mean time between frames, from the timestamps of one Z and C, which may be negative."""
    times_by_plane: defaultdict[tuple[float, ...], dict[float, float]] = defaultdict(dict)
    for plane in pixels.iterfind("{*}Plane[@DeltaT]"):
        if (time := parse_coordinate(plane.get("DeltaT"), plane.get("DeltaTUnit", "s"))) is not None:
            index = _get_plane_index(plane)
            times_by_plane[index[1:]][index[0]] = time
    times = max(times_by_plane.values(), key=len, default={})
    if len(times) < 2:
        return None
    return parse_step((times[max(times)] - times[min(times)]) / (max(times) - min(times)), "s")


def _parse_wells(element: Element) -> list[tuple[str, Well]]:
    """Return the ID and the location of each image of a Plate element."""
    wells = [
        (int(well.get("Row", 0)), int(well.get("Column", 0)), well) for well in element.iterfind("{*}Well")
    ]
    names = []
    for dim, (kind, default_convention) in enumerate((("Row", "letter"), ("Column", "number"))):
        count = max([int(element.get(f"{kind}s", 0)), *((row, column)[dim] + 1 for row, column, _ in wells)])
        if count > _MAX_PLATE_SIDE:
            return []
        is_lettered = element.get(f"{kind}NamingConvention", default_convention) == "letter"
        names.append([format_row_name(index) if is_lettered else str(index + 1) for index in range(count)])
    plate = Plate(name=element.get("Name", ""), rows=names[0], columns=names[1])
    return [
        (reference.get("ID", ""), Well(row=names[0][row], column=names[1][column], field=field, plate=plate))
        for row, column, well in wells
        for field, reference in enumerate(well.iterfind("{*}WellSample/{*}ImageRef"))
    ]
