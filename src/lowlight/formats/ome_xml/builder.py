"""Construction of OME-XML. tifffile describes the pixels, and this module adds the acquisition."""

import math
from dataclasses import dataclass
from uuid import uuid4
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from lowlight.core.metadata import Well
from lowlight.formats.acquisition import MODALITIES, Channel
from lowlight.formats.axis_mapping import AxisMapping
from lowlight.formats.ome_xml.parser import EMBEDDED_NAMESPACE, UNCALIBRATED_UNIT
from lowlight.formats.plate import PlateLayout, build_plate_layout, find_standard_indices
from lowlight.formats.units import parse_positive_float
from lowlight.formats.write_request import WriteRequest, remove_control_characters
from lowlight.version import __version__

_OME_NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_MEDIA = {"oil": "Oil", "water": "Water", "glycerol": "Glycerol", "air": "Air", "silicone": "Other"}
_ACQUISITION_MODES = {
    *MODALITIES,
    *(
        "SingleMoleculeImaging",
        "FluorescenceLifetime",
        "SpectralImaging",
        "FluorescenceCorrelationSpectroscopy",
    ),
    *("NearFieldScanningOpticalMicroscopy", "SecondHarmonicGenerationImaging", "PALM", "STORM", "FSM", "LCM"),
    "Other",
}
_MODES_BY_MODALITY = {modality: mode for mode, modality in reversed(MODALITIES.items())}

type _Attributes = dict[str, object]


@dataclass(frozen=True)
class _ImageAdditions:
    objective: _Attributes
    objective_settings: _Attributes
    channels: list[_Attributes]
    first_plane: _Attributes
    well: Well | None


class OmeXmlBuilder:
    """Collects the description of each image of a file. It keeps no pixels."""

    def __init__(self) -> None:
        # tifffile's default UUID would contain this machine's MAC address.
        self._xml = tifffile.OmeXml(Creator=f"Lowlight {__version__}", UUID=str(uuid4()))
        self._additions: list[_ImageAdditions] = []

    def add_image(
        self, request: WriteRequest, mapping: AxisMapping, dtype: np.dtype, embedded_json: str | None = None
    ) -> None:
        height, width, sample_count = map(mapping.get_stored_size, "YXS")
        plane_count = math.prod(mapping.stored_shape) // (height * width * sample_count)
        fields = {
            "Name": request.name,
            "TimeIncrement": request.get_step("T", "s"),
            **{f"PhysicalSize{axis}": request.get_step(axis, "um") for axis in "XYZ"},
            "CommentAnnotation": embedded_json and {"Namespace": EMBEDDED_NAMESPACE, "Value": embedded_json},
        }
        self._xml.addimage(
            dtype,
            mapping.stored_shape,
            (plane_count, 1, 1, height, width, sample_count),
            axes="".join(mapping.groups),
            **{key: value for key, value in fields.items() if value},
        )
        self._additions.append(_describe_acquisition(request, mapping.get_stored_size("C")))

    def build_document(self, has_tiff_data: bool = True) -> str:
        """Return the document in ASCII, as a TIFF tag requires. Elements are in the order of the schema."""
        root = ElementTree.fromstring(self._xml.tostring())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
        root.set("xmlns", _OME_NAMESPACE)
        instrument = _create_element("Instrument", {"ID": "Instrument:0"})
        objective_ids: dict[str, str] = {}
        for image, additions in zip(root.iterfind("Image"), self._additions, strict=True):
            (pixels,) = image.findall("Pixels")
            for channel, attributes in zip(pixels.iterfind("Channel"), additions.channels, strict=True):
                channel.attrib.update(_format_attributes(attributes))
            if not has_tiff_data:
                for data in pixels.findall("TiffData"):
                    data.tag, data.attrib = "MetadataOnly", {}
            if additions.first_plane:
                pixels.append(
                    _create_element("Plane", {"TheZ": 0, "TheT": 0, "TheC": 0} | additions.first_plane)
                )
            if any([*additions.objective.values(), *additions.objective_settings.values()]):
                if (key := repr(additions.objective)) not in objective_ids:
                    objective_ids[key] = f"Objective:0:{len(objective_ids)}"
                    instrument.append(
                        _create_element("Objective", {"ID": objective_ids[key]} | additions.objective)
                    )
                image[:0] = [
                    _create_element("InstrumentRef", {"ID": "Instrument:0"}),
                    _create_element(
                        "ObjectiveSettings", {"ID": objective_ids[key]} | additions.objective_settings
                    ),
                ]
        if len(instrument):
            root.insert(0, instrument)
        if layout := build_plate_layout([additions.well for additions in self._additions]):
            root.insert(0, _create_plate(layout))
        content: bytes = ElementTree.tostring(root, "us-ascii")
        return '<?xml version="1.0" encoding="UTF-8"?>' + content.decode()


def _format_attributes(attributes: _Attributes) -> dict[str, str]:
    return {
        key: remove_control_characters(value) for key, value in attributes.items() if value not in (None, "")
    }


def _create_element(tag: str, attributes: _Attributes) -> Element:
    return Element(tag, _format_attributes(attributes))


def _describe_acquisition(request: WriteRequest, channel_count: int) -> _ImageAdditions:
    optics = request.stack.metadata.get("optics") or {}
    medium, default_mode = (
        _MEDIA.get(optics.get("immersion", "")),
        _MODES_BY_MODALITY.get(optics.get("modality", "")),
    )
    first_plane: _Attributes = {}
    for axis, coordinate in request.position.items():
        if axis in ("X", "Y", "Z"):
            is_calibrated = axis not in request.stack.axes or request.get_step(axis, "um")
            first_plane[f"Position{axis}"] = coordinate
            first_plane[f"Position{axis}Unit"] = "µm" if is_calibrated else UNCALIBRATED_UNIT
    return _ImageAdditions(
        objective={
            "Model": optics.get("objective"),
            "LensNA": parse_positive_float(optics.get("na")),
            "NominalMagnification": parse_positive_float(optics.get("magnification")),
            "Immersion": medium,
        },
        objective_settings={
            "Medium": medium,
            "RefractiveIndex": parse_positive_float(optics.get("immersion_index")),
        },
        channels=[
            _describe_channel(channel, default_mode) for channel in request.get_channels(channel_count)
        ],
        first_plane=first_plane,
        well=request.stack.metadata.get("well"),
    )


def _describe_channel(channel: Channel, default_mode: str | None) -> _Attributes:
    return {
        "Name": channel.name,
        "Color": channel.colour and int.from_bytes(bytes.fromhex(f"{channel.colour}FF"), signed=True),
        "EmissionWavelength": channel.emission_nm,
        "ExcitationWavelength": channel.excitation_nm,
        "PinholeSize": channel.pinhole_um,
        "AcquisitionMode": channel.mode if channel.mode in _ACQUISITION_MODES else default_mode,
    }


def _create_plate(layout: PlateLayout) -> Element:
    rows, columns = find_standard_indices(layout.plate)
    attributes: _Attributes = {"ID": "Plate:0", "Name": layout.plate["name"]}
    attributes |= {"Rows": max(rows) + 1, "RowNamingConvention": "letter"}
    attributes |= {"Columns": max(columns) + 1, "ColumnNamingConvention": "number"}
    plate = _create_element("Plate", attributes)
    for well_index, ((row, column), fields) in enumerate(layout.fields.items()):
        well = _create_element(
            "Well", {"ID": f"Well:{well_index}", "Row": rows[row], "Column": columns[column]}
        )
        for _, image_index in sorted(fields.items()):
            sample = _create_element("WellSample", {"ID": f"WellSample:{image_index}", "Index": image_index})
            sample.append(_create_element("ImageRef", {"ID": f"Image:{image_index}"}))
            well.append(sample)
        plate.append(well)
    return plate
