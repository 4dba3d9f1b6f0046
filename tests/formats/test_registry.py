"""One registry entry adds a format."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lowlight import formats
from lowlight.core.dask_source import get_input_paths
from lowlight.formats import registry
from lowlight.formats.image_entry import ImageEntry
from lowlight.formats.input_file import InputFile
from lowlight.formats.units import parse_step


@pytest.mark.parametrize("image_format", registry.FORMATS, ids=lambda image_format: image_format.name)
def test_registered_functions_can_be_loaded(image_format):
    assert callable(image_format.load_reader()) and callable(image_format.load_reader(single_file=True))
    assert not image_format.write_suffixes or callable(image_format.load_writer())
    assert {*image_format.write_suffixes, *image_format.metadata_suffixes} <= set(image_format.suffixes)


def test_each_suffix_selects_one_format():
    assert len(set(formats.READ_SUFFIXES)) == len(formats.READ_SUFFIXES)
    for suffix in formats.READ_SUFFIXES:
        assert formats.get_image_suffix(f"Cell 1.5{suffix.upper()}") == suffix


def test_new_reader_gets_calibration_stacking_input_paths_and_error_messages(tmp_path, monkeypatch):
    def read_entries(path):
        steps = {"X": parse_step(65, "nm")}
        return [ImageEntry(levels=[np.load(path)], axes="YX", files=(InputFile(path),), steps=steps)]

    monkeypatch.setitem(sys.modules, "lowlight.formats.npy", SimpleNamespace(read_entries=read_entries))
    npy_format = registry.ImageFormat("NPY", (".npy",), "npy:read_entries")
    monkeypatch.setattr(registry, "FORMATS", (*registry.FORMATS, npy_format))
    pixels, paths = np.arange(40).reshape(2, 4, 5), (tmp_path / "plane0.npy", tmp_path / "plane1.npy")
    for path, plane in zip(paths, pixels, strict=True):
        np.save(path, plane)

    stack = formats.read(tmp_path)
    assert (stack.axes, stack.step("X")) == ("IYX", pytest.approx(0.065))
    assert_array_equal(stack.data, pixels)
    assert get_input_paths(stack.data) == paths
    paths[0].write_bytes(b"not an array")
    with pytest.raises(ValueError, match=r"plane0\.npy cannot be read"):
        formats.read(paths[0])
