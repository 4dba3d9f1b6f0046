"""OME-Zarr of each version and location, and the protection of existing stores."""

import json
import pickle
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dask
import numpy as np
import pytest
import zarr
from format_builders import get_steps, make_pixels, write_ngff_image
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from lowlight import LowlightWarning, formats
from lowlight.core.dask_source import create_lazy_array
from lowlight.core.stack import Stack

PIXELS = make_pixels(6, 512, 512, dtype=np.float32)
PLANE = make_pixels(8, 10)


def write_version_0_6(path, transforms, version="0.6"):
    group = zarr.open_group(path, mode="w")
    group.create_array("s0", data=make_pixels(2, 8, 10))
    axes = [
        {"name": "c", "type": "channel"},
        *({"name": name, "type": "space", "unit": "nanometer"} for name in "yx"),
    ]
    parts = [{"type": "translation", "translation": [0, 10, 20]}, {"type": "scale", "scale": [1, 100, 200]}]
    sequence = {
        "type": "sequence",
        "transformations": parts,
        "input": {"path": "s0"},
        "output": {"name": "own"},
    }
    multiscale = {
        "coordinateSystems": [{"name": name, "axes": axes} for name in ("world", "own")],
        "datasets": [{"path": "s0", "coordinateTransformations": [sequence]}],
        "coordinateTransformations": [
            item | {"input": {"name": "own"}, "output": {"name": "world"}} for item in transforms
        ],
    }
    group.attrs["ome"] = {"version": version, "multiscales": [multiscale]}


@pytest.mark.parametrize("version", ["0.6", "0.6rc0", "0.6.dev3"])
def test_version_0_6_gives_axes_scale_and_position(tmp_path, version):
    write_version_0_6(tmp_path / "a.zarr", [{"type": "scale", "scale": [1, 2, 2]}], version)
    stack = formats.read(tmp_path / "a.zarr")
    assert (stack.axes, get_steps(stack)) == ("CYX", {"Y": 0.2, "X": 0.4})
    assert stack.metadata["position"] == approx({"Y": 2, "X": 8})


def test_version_0_6_affine_is_kept_in_micrometres(tmp_path):
    write_version_0_6(
        tmp_path / "a.zarr", [{"type": "affine", "affine": [[1, 0, 0, 0], [0, 0, -1, 5000], [0, 1, 0, 0]]}]
    )
    formats.write(tmp_path / "b.ome.tif", formats.read(tmp_path / "a.zarr"))
    affine = formats.read(tmp_path / "b.ome.tif").metadata["affine"]
    assert affine["axes"] == "YX"
    assert_allclose(affine["matrix"], [[0, -1, 5], [1, 0, 0], [0, 0, 1]])


def test_unsupported_transformation_is_reported(tmp_path):
    write_version_0_6(tmp_path / "a.zarr", [{"type": "displacements", "path": "field"}])
    assert "'displacements' was not applied" in formats.read(tmp_path / "a.zarr").metadata["notes"][0]


def test_scene_positions_its_tiles(tmp_path):
    shift = {
        "type": "translation",
        "translation": [0, 0, 7000],
        "input": {"path": "tile", "name": "own"},
        "output": {"name": "world"},
    }
    zarr.open_group(tmp_path / "a.zarr", mode="w").attrs["ome"] = {
        "version": "0.6",
        "scene": {"coordinateTransformations": [shift]},
    }
    write_version_0_6(tmp_path / "a.zarr/tile", [])
    assert formats.read(tmp_path / "a.zarr").metadata["position"] == approx({"Y": 1, "X": 11})


@pytest.mark.parametrize("version", ["0.7", "0.10", "1.0", "next"])
def test_later_version_is_refused(tmp_path, version):
    write_version_0_6(tmp_path / "a.zarr", [], version)
    write_ngff_image(tmp_path / "b.zarr", PLANE, version)
    for name in ("a.zarr", "b.zarr"):
        with pytest.raises(ValueError, match=f"version {version}"):
            formats.read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "is_nested"), [("b.ome.zarr.zip", False), ("b.ozx", False), ("b.zip", True)]
)
def test_zipped_store_is_read(tmp_path, name, is_nested):
    write_ngff_image(tmp_path / "a.zarr", PLANE)
    contents = (tmp_path, "a.zarr") if is_nested else (tmp_path / "a.zarr",)
    shutil.move(shutil.make_archive(tmp_path / "archive", "zip", *contents), tmp_path / name)
    stack = formats.read(tmp_path / name)
    assert get_steps(stack) == {"Y": 0.1, "X": 0.1}
    assert_array_equal(pickle.loads(pickle.dumps(stack.data)).compute(), PLANE)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serve `tmp_path` on loopback, also as the S3 endpoint, where each directory is a bucket."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def end_headers(self):
            self.send_header("ETag", '"1"')
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", url := f"http://127.0.0.1:{server.server_port}")
        yield url
        server.shutdown()


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("is_plate", [False, True])
def test_remote_store_is_read_without_listing(tmp_path, server_url, scheme, is_plate):
    (bucket := tmp_path / "bucket").mkdir()
    wells = [{"well": {"row": "B", "column": column, "field": 0}} if is_plate else {} for column in "23"]
    formats.write_all(
        bucket / "a.zarr", [Stack(PLANE + index, "YX", metadata=well) for index, well in enumerate(wells)]
    )
    write_ngff_image(bucket / "old.zarr", PLANE)
    base = f"{server_url}/bucket" if scheme == "http" else "s3://bucket"
    _, stack = formats.read_all(f"{base}/a.zarr/")
    assert_array_equal(pickle.loads(pickle.dumps(stack.data)).compute(), PLANE + 1)
    formats.write(tmp_path / "copy.tif", formats.read(f"{base}/old.zarr"))
    assert_array_equal(formats.read(tmp_path / "copy.tif").data.compute(), PLANE)
    with pytest.raises(ValueError, match="is not a Zarr"):
        formats.read(f"{base}/absent.zarr")


def create_interruptible_array(name, calls, interrupt_after=None):
    class Source:
        shape, dtype = PIXELS.shape, PIXELS.dtype

        def __getitem__(self, window):
            if len(calls) == interrupt_after:
                raise KeyboardInterrupt
            calls.append(window[0].start)
            return PIXELS[window]

    return create_lazy_array(Source(), (1, 512, 512), name)


DAMAGES = {
    "deleted": lambda chunk: chunk.unlink(),
    "empty": lambda chunk: chunk.write_bytes(b""),
    "altered": lambda chunk: shutil.copy(chunk.parents[2] / "0/0/0", chunk),
    "metadata": lambda chunk: (chunk.parents[3] / "zarr.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_resumed_job_recomputes_a_damaged_chunk(tmp_path, damage):
    path, calls, name = tmp_path / "out.zarr", [], f"job-{damage}"
    with dask.config.set(scheduler="synchronous"):
        interrupted_calls = []
        with pytest.raises(KeyboardInterrupt):
            formats.write(path, create_interruptible_array(name, interrupted_calls, 4))
        DAMAGES[damage](next(tmp_path.glob(".*/*/out.zarr/0/c/1/0/0")))
        formats.write(path, create_interruptible_array(name, calls))
    assert 1 in calls and (0 in calls) == (damage == "metadata")
    assert_array_equal(formats.read(path).data.compute(), PIXELS)


def test_chunk_lost_during_a_job_keeps_the_previous_output(tmp_path):
    formats.write(path := tmp_path / "out.zarr", PLANE)

    def delete_chunk(fraction):
        for chunk in tmp_path.glob(".*/*/out.zarr/0/c/0/0/0") if fraction == 1 else ():
            chunk.unlink()

    with pytest.raises(OSError, match="lost"):
        formats.write(path, PIXELS, overwrite=True, progress=delete_chunk)
    assert_array_equal(formats.read(path).data.compute(), PLANE)


def test_collection_resumes_after_its_completed_images(tmp_path):
    path, calls = tmp_path / "out.zarr", []
    with dask.config.set(scheduler="synchronous"):
        with pytest.raises(KeyboardInterrupt, match="will resume"):
            formats.write_all(
                path, [create_interruptible_array("first", []), create_interruptible_array("second", [], 0)]
            )
        formats.write_all(path, [create_interruptible_array("first", calls), PLANE])
    assert calls == [5]  # only to verify that the array is unchanged
    for stack, expected in zip(formats.read_all(path), (PIXELS, PLANE), strict=True):
        assert_array_equal(stack.data.compute(), expected)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("image_count", [1, 2])
@pytest.mark.parametrize("name", ["notes.txt", "labels/zarr.json", "7/zarr.json", "0/notes.txt"])
def test_overwrite_refuses_our_store_with_added_files(tmp_path, image_count, name):
    formats.write_all(path := tmp_path / "a.zarr", [PLANE] * image_count)
    (path / ".DS_Store").touch()
    formats.write_all(path, [PLANE] * image_count, overwrite=True)
    (path / name).parent.mkdir(exist_ok=True)
    (path / name).write_text("{}")
    with pytest.raises(IsADirectoryError, match="did not write"):
        formats.write(path, PLANE, overwrite=True)
    assert (path / name).exists()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_overwrite_refuses_a_foreign_group(tmp_path, zarr_format):
    zarr.open_group(path := tmp_path / "a.zarr", mode="w", zarr_format=zarr_format).create_array(
        "0", data=PLANE
    )
    with pytest.raises(IsADirectoryError, match="did not write"):
        formats.write(path, PLANE + 1, overwrite=True)
    assert_array_equal(zarr.open_array(path / "0")[:], PLANE)


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 0), ("uint8", 255), ("float32", 0), ("float32", np.nan)]
)
def test_blanked_frame_is_read_and_lost_chunk_is_reported(tmp_path, dtype, value):
    formats.write(path := tmp_path / "a.zarr", expected := PIXELS.astype(dtype))
    zarr.open_array(path / "0", mode="r+")[2] = expected[2] = value
    assert_array_equal(formats.read(path).data.compute(), expected)
    (path / "0/c/3/0/0").unlink()
    with pytest.raises(ValueError, match="truncated"):
        formats.read(path).data.compute()


def test_blanked_frame_of_a_store_with_fill_value_zero_is_read_with_a_warning(tmp_path):
    formats.write(path := tmp_path / "a.zarr", PIXELS)
    document = json.loads((path / "0/zarr.json").read_text())
    (path / "0/zarr.json").write_text(json.dumps(document | {"fill_value": 0}))
    zarr.open_array(path / "0", mode="r+")[2] = 0
    with pytest.warns(LowlightWarning, match="blanked or lost"):
        assert not formats.read(path, load=PIXELS.size).data[2].any()
