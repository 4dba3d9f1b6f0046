"""A small file that declares more than the limits is refused when it is opened, with the cause."""

import bz2
import gzip
import json
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr

from lowlight import formats
from lowlight.core.stack import Stack
from lowlight.formats import limits
from lowlight.formats.input_file import CompressedInputFile

PLANE = np.ones((8, 8), np.uint8)


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [
        ((10**9, 8, 8), (1, 8, 8), "per axis"),
        ((10**6,) * 3, (1, 8, 8), "pixels"),
        ((2,) * 20, (1,) * 20, "dimensions"),
        ((10**5, 10**5), (10**5, 10**5), "decompresses"),
    ],
)
def test_zarr_declaration_beyond_a_limit_is_refused(tmp_path, shape, chunks, message):
    zarr.create_array(tmp_path / "a.zarr", shape=shape, chunks=chunks, dtype="uint8")
    with pytest.raises(ValueError, match=message):
        formats.read(tmp_path / "a.zarr")


def test_zarr_of_a_whole_cleared_brain_is_within_the_limits(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(20000, 30000, 30000), chunks=(128,) * 3, dtype="uint16")
    assert formats.contents(tmp_path / "a.zarr")[0].shape == (20000, 30000, 30000)


@pytest.mark.parametrize(
    ("options", "old", "new"),
    [
        ({"ome": True}, 'SizeT="1"', 'SizeT="2000000000"'),
        ({"ome": True}, 'PlaneCount="1"', 'PlaneCount="2000000000"'),
        ({"imagej": True}, "images=1", "images=2000000000\nframes=2000000000"),
    ],
)
def test_tiff_plane_count_beyond_the_limit_is_refused(tmp_path, options, old, new):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANE, **options)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace(old, new))
    with pytest.raises(ValueError, match="limit"):
        formats.read(path)


def test_tiff_strip_beyond_the_limit_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANE, compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[name].overwrite(60000)
    with pytest.raises(ValueError, match="decompresses to 3,600,000,000 bytes"):
        formats.read(path)


def test_png_and_jpeg_beyond_the_limit_are_refused(tmp_path):
    png, jpeg = bytearray(imagecodecs.png_encode(PLANE)), bytearray(imagecodecs.jpeg_encode(PLANE))
    struct.pack_into(">II", png, 16, 60000, 60000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    for name, content in {"a.png": png, "a.jpg": jpeg}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match="decompresses to 3,600,000,000 bytes"):
            formats.read(tmp_path / name)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress], ids=["gzip", "bzip2"])
def test_compressed_stream_is_limited_in_size(tmp_path, monkeypatch, compress):
    (path := tmp_path / "a.gz").write_bytes(compress(bytes(2**21)))
    assert CompressedInputFile(path).size == 2**21
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", 2**20)
    with pytest.raises(ValueError, match="more than the limit of 1,048,576 bytes"):
        CompressedInputFile(path)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif", "a.zarr"])
def test_json_beyond_the_limit_is_neither_read_nor_written(tmp_path, monkeypatch, name):
    stack = Stack(PLANE, "YX", metadata={"channel_names": ["x" * 5000]})
    formats.write(path := tmp_path / name, stack)
    monkeypatch.setattr(limits, "MAX_JSON_BYTES", 4000)
    with pytest.raises(ValueError, match="JSON metadata; the limit is 4,000"):
        formats.read(path)
    with pytest.raises(ValueError, match="JSON metadata; the limit is 4,000"):
        formats.write(path, stack, overwrite=True)


def test_zarr_metadata_cannot_refer_outside_its_store(tmp_path):
    formats.write(path := tmp_path / "a.zarr", PLANE)
    document = json.loads((path / "zarr.json").read_text())
    document["attributes"]["ome"]["multiscales"][0]["datasets"][0]["path"] = "../a.zarr/0"
    (path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="outside the store"):
        formats.read(path)
