"""Writing OME-TIFF and ImageJ TIFF. tifffile creates an empty file, and chunks are written by offset."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from lowlight.core.types import Array, Window
from lowlight.formats.acquisition import INVERTED_GREY_LUT
from lowlight.formats.axis_mapping import AxisMapping, assign_axis_groups
from lowlight.formats.embedded_metadata import encode_embedded_metadata
from lowlight.formats.ome_xml.builder import OmeXmlBuilder
from lowlight.formats.raw import RawSink, check_free_space, hide_magic_bytes
from lowlight.formats.registry import get_image_suffix
from lowlight.formats.streaming.chunks import ArraySink, ChunkWriter, WriteChunks
from lowlight.formats.streaming.executor import stream_chunks
from lowlight.formats.tiff import imagej
from lowlight.formats.write_request import CollectionRequest, WriteRequest
from lowlight.version import __version__

_FALLBACK_DTYPES = {"bool": "uint8", "float16": "float32", "int64": "float64", "uint64": "float64"}
_MAGIC_BYTE_COUNT = 4
# A classic TIFF has 32-bit offsets. This limit reserves 64 MiB for the metadata.
_MAX_CLASSIC_BYTES = 2**32 - 2**26
_IFD_BYTES = 512
# Other programs read a strip whole, so a larger plane is split into strips of this size.
_STRIP_BYTES = 2**24
# The size limit of a Java array, and so of an ImageJ plane.
_IMAGEJ_PLANE_LIMIT_BYTES = 2**31


def write_tiff(request: WriteRequest) -> list[str]:
    image = _TiffImage(request)
    with request.stage_output() as path:
        if ".ome" in get_image_suffix(request.path) or image.plane_bytes >= _IMAGEJ_PLANE_LIMIT_BYTES:
            return _write_ome_tiff(path, [request], image.is_large)
        return _write_imagej_tiff(path, image)


def write_tiff_collection(collection: CollectionRequest) -> list[str]:
    with collection.stage_output() as path:
        # The total size is unknown when the header is written.
        return _write_ome_tiff(path, collection, is_bigtiff=True)


class _TiffImage:
    """One image, and the layout of its pages."""

    def __init__(self, request: WriteRequest):
        self.request, self.converter = request, request.create_converter(_FALLBACK_DTYPES)
        self.dtype = self.converter.stored_dtype.newbyteorder("<")
        sizes = dict(zip(request.stack.axes, request.shape, strict=True))
        self.is_rgb = sizes.get("S") == 3 and self.dtype.name == "uint8"
        self.row_bytes = sizes["X"] * self.dtype.itemsize * (3 if self.is_rgb else 1)
        self.plane_bytes = self.row_bytes * sizes["Y"]
        self.total_bytes = request.pixel_count * self.dtype.itemsize
        page_count = self.total_bytes // self.plane_bytes
        stored_bytes = max(self.total_bytes, request.pixel_count * imagej.get_page_dtype(self.dtype).itemsize)
        self.is_large = stored_bytes + page_count * _IFD_BYTES > _MAX_CLASSIC_BYTES

    def allocate_pages(
        self, writer: tifffile.TiffWriter, mapping: AxisMapping, dtype: np.dtype, **options: Any
    ) -> RawSink:
        """Append empty pages to the file, and return the sink of their pixels."""
        path = Path(writer.filehandle.path)
        check_free_space(path, self.request.pixel_count * dtype.itemsize)
        is_inverted = set(self.request.stack.metadata.get("channel_luts") or ()) == {INVERTED_GREY_LUT}
        data_location = writer.write(
            shape=mapping.stored_shape,
            dtype=dtype,
            photometric="rgb" if self.is_rgb else "miniswhite" if is_inverted else "minisblack",
            planarconfig="contig" if self.is_rgb else None,
            rowsperstrip=max(_STRIP_BYTES // self.row_bytes, 1),
            software=f"Lowlight {__version__}",
            metadata=None,
            returnoffset=True,
            **options,
        )
        writer.filehandle.flush()
        assert data_location is not None
        return RawSink(path, data_location[0], mapping.stored_shape, dtype)

    def write_pixels(self, sink: ArraySink, mapping: AxisMapping) -> list[str]:
        request = self.request
        chunks = WriteChunks(request.stack.data, mapping)
        counts = stream_chunks(chunks, ChunkWriter(sink, mapping, self.converter), request.report_progress)
        return self.converter.format_warnings(counts, request.pixel_count)


def _write_ome_tiff(path: Path, requests: Iterable[WriteRequest], is_bigtiff: bool) -> list[str]:
    builder = OmeXmlBuilder()
    with (
        ExitStack() as exit_stack,
        tifffile.TiffWriter(path, bigtiff=is_bigtiff, byteorder="<", ome=False) as writer,
    ):
        writer.filehandle.flush()
        exit_stack.enter_context(hide_magic_bytes(path, _MAGIC_BYTE_COUNT))
        descriptions = iter(["OME"])  # the first page reserves the tag

        def write_series(request: WriteRequest) -> list[str]:
            image = _TiffImage(request)
            mapping = request.create_axis_mapping(_assign_ome_axis_groups(request.stack.axes, image.is_rgb))
            builder.add_image(request, mapping, image.dtype, encode_embedded_metadata(request.stack, mapping))
            sink = image.allocate_pages(writer, mapping, image.dtype, description=next(descriptions, None))
            return image.write_pixels(sink, mapping)

        messages = list(chain.from_iterable(map(write_series, requests)))
    tifffile.tiffcomment(path, builder.build_document())
    return messages


def _write_imagej_tiff(path: Path, image: _TiffImage) -> list[str]:
    request, page_dtype = image.request, imagej.get_page_dtype(image.dtype)
    mapping = request.create_axis_mapping(assign_axis_groups(request.stack.axes, "TZC", "TZ", image.is_rgb))
    x_step, y_step = request.get_step("X", "um"), request.get_step("Y", "um")
    description = imagej.build_description(request, mapping)
    with tifffile.TiffWriter(path, byteorder="<", ome=False) as writer:
        page_sink = image.allocate_pages(
            writer,
            mapping,
            page_dtype,
            description=description
            if page_dtype == image.dtype
            else imagej.add_exact_pixels(description, image.dtype, 0),
            extratags=imagej.build_tags(request, mapping),
            resolution=(1 / x_step, 1 / y_step) if x_step and y_step else None,
            resolutionunit="none",
            truncate=image.is_large,  # beyond 4 GB, ImageJ writes one IFD for all planes
        )
    sink: ArraySink = page_sink
    if page_dtype != image.dtype:
        check_free_space(path, image.total_bytes + request.pixel_count * page_dtype.itemsize)
        offset = path.stat().st_size
        tifffile.tiffcomment(path, imagej.add_exact_pixels(description, image.dtype, offset))
        sink = _DuplicatingSink(page_sink, RawSink(path, offset, mapping.stored_shape, image.dtype))
    with hide_magic_bytes(path, _MAGIC_BYTE_COUNT):
        return image.write_pixels(sink, mapping)


@dataclass(frozen=True, eq=False)
class _DuplicatingSink:
    page_sink: RawSink
    exact_sink: RawSink

    def __setitem__(self, window: Window, pixels: Array) -> None:
        with np.errstate(over="ignore"):
            self.page_sink[window] = pixels
        self.exact_sink[window] = pixels


def _assign_ome_axis_groups(axes: str, is_rgb: bool) -> dict[str, str]:
    """OME accepts T, C and Z in any order, and one more axis as a subdivision (Modulo) of T."""
    extra_axes = "".join(axis for axis in axes if axis not in "TCZYXS")
    standard_axes = "".join(axis for axis in axes if axis not in extra_axes)
    stored_axes = "".join(dict.fromkeys([*(axis for axis in axes if axis in "TCZ"), *"TCZ"]))
    standard_groups = assign_axis_groups(standard_axes, stored_axes, "", is_rgb)
    groups = list(standard_groups.items())
    if extra_axes:
        modulo_axis = extra_axes if extra_axes in set("APRHE") else "Q"
        position = list(standard_groups).index("T") + 1 if "T" in standard_groups else 0
        groups.insert(position, (modulo_axis, extra_axes))
    return dict(groups)
