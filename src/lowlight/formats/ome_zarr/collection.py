"""Writing several images as an OME-Zarr plate, or as a collection in the layout of bioformats2raw.

Each image is written to its own directory with its own journal, so a job resumes in any image. They are moved
into the store at the end, when it is known whether they form a plate.
"""

import shutil
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zarr.types import JSON

from lowlight.core.atomic_write import JOURNAL_NAME
from lowlight.core.metadata import Well
from lowlight.core.zarr_ownership import MEMBERS_ATTRIBUTE, OME_XML_KEY
from lowlight.formats.ome_xml.builder import OmeXmlBuilder
from lowlight.formats.ome_zarr.writer import ImageWriter, compute_input_fingerprint, write_group
from lowlight.formats.plate import PlateLayout, build_plate_layout
from lowlight.formats.write_request import CollectionRequest, WriteRequest

_VERSION = "0.5"
_LAYOUT_VERSION = 3


class _WrittenImage(NamedTuple):
    path: Path
    well: Well | None
    messages: list[str]


def write_ome_zarr_collection(collection: CollectionRequest) -> list[str]:
    builder, compute_fingerprint = OmeXmlBuilder(), cache(compute_input_fingerprint)
    with collection.stage_output("collection") as path:
        shutil.rmtree(path, ignore_errors=True)

        def write_image(request: WriteRequest, index: int) -> _WrittenImage:
            writer = ImageWriter(request, compute_fingerprint)
            job_directory = path.with_name("images") / str(index) / writer.job_id
            if not job_directory.exists():
                shutil.rmtree(job_directory.parent, ignore_errors=True)
                job_directory.mkdir(parents=True)
            dtype = writer.converter.stored_dtype
            is_ome_dtype = dtype.kind == "f" or dtype.itemsize < 8
            builder.add_image(request, writer.mapping, dtype if is_ome_dtype else np.dtype(np.float64))
            try:
                messages = writer.write_image(job_directory / "image")
            finally:
                if (job_directory / JOURNAL_NAME).exists():
                    path.with_name(JOURNAL_NAME).touch()
            return _WrittenImage(job_directory / "image", request.stack.metadata.get("well"), messages)

        images = list(map(write_image, collection, count()))
        if layout := build_plate_layout([image.well for image in images]):
            keys, attributes = _write_plate_groups(path, layout)
        else:
            keys, attributes = (
                {index: str(index) for index in range(len(images))},
                {"bioformats2raw.layout": _LAYOUT_VERSION},
            )
            write_group(path / "OME", {"ome": {"version": _VERSION, "series": list(keys.values())}})
            (path / OME_XML_KEY).write_text(builder.build_document(has_tiff_data=False))
        for index, key in keys.items():
            images[index].path.rename(path / key)
        write_group(
            path, {"ome": {"version": _VERSION, **attributes}, MEMBERS_ATTRIBUTE: list(keys.values())}
        )
    return [message for image in images for message in image.messages]


def _write_plate_groups(path: Path, layout: PlateLayout) -> tuple[dict[int, str], dict[str, JSON]]:
    """Write the rows and wells. Return the key of each image by index, and the attributes of the plate."""
    rows, columns = layout.plate["rows"], layout.plate["columns"]
    keys: dict[int, str] = {}
    wells: list[JSON] = []
    for (row, column), fields in layout.fields.items():
        well_key = f"{rows[row]}/{columns[column]}"
        well: JSON = {"images": [{"path": str(field)} for field in sorted(fields)]}
        write_group(path / rows[row], {})
        write_group(path / well_key, {"ome": {"version": _VERSION, "well": well}})
        keys |= {image_index: f"{well_key}/{field}" for field, image_index in fields.items()}
        wells.append({"path": well_key, "rowIndex": row, "columnIndex": column})
    plate: JSON = {
        "name": layout.plate["name"] or "plate",
        "rows": [{"name": name} for name in rows],
        "columns": [{"name": name} for name in columns],
        "wells": wells,
        "field_count": max(map(len, layout.fields.values())),
    }
    return keys, {"plate": plate}
