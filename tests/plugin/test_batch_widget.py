"""The Batch widget, in a real viewer."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lowlight as ll
from lowlight.plugin.widgets import batch

pytestmark = pytest.mark.filterwarnings("ignore::lowlight.LowlightWarning")
INPUT_NAMES = ("a.ome.tif", "b.ome.tif", "day 2/c.ome.tif")


@pytest.fixture
def batch_widget(open_widget, cells, tmp_path):
    """The widget, set to a directory of three images whose emission wavelengths differ."""
    (tmp_path / "raw" / "day 2").mkdir(parents=True)
    for index, name in enumerate(INPUT_NAMES):
        optics = {"na": 1.0, "emission": [0.45 + 0.1 * index]}
        stack = ll.Stack(cells[:48, 48 * index :][:, :48], "YX", (0.1, 0.1), ("um", "um"), {"optics": optics})
        ll.write(tmp_path / "raw" / name, stack)
    widget = open_widget("Batch")
    widget.input_directory.value, widget.output_directory.value = tmp_path / "raw", tmp_path / "out"
    return widget


def list_statuses(widget):
    return [widget.table.item(row, 1).text() for row in range(widget.table.rowCount())]


def test_batch_applies_current_settings_with_each_files_optics(
    batch_widget, open_widget, wait_until_idle, tmp_path
):
    (tmp_path / "raw" / "broken.tif").write_text("not an image")
    settings = open_widget("Deconvolve")
    settings.psf.source.value, settings.refine_psf.value = "Widefield", False
    settings.method.value, settings.iterations.value = "richardson_lucy", "2"
    batch_widget.operation.value, batch_widget.output_format.value = "Deconvolve", "FITS"
    batch_widget.run_button.native.click()
    assert wait_until_idle(batch_widget) == "Finished: 3 done, 1 failed."
    assert list_statuses(batch_widget) == ["done", "done", "failed", "done"]
    batch_widget.table.setCurrentCell(2, 0)
    assert batch_widget.details_label.text().startswith("broken.tif: ")
    for name in INPUT_NAMES:
        stack = ll.read(tmp_path / "raw" / name)
        stack = replace(stack, data=np.asarray(stack.data))
        expected = ll.deconvolve(stack, "widefield", method="richardson_lucy", iterations=2, refine_psf=False)
        assert_array_equal(ll.read(tmp_path / "out" / name.replace(".ome.tif", ".fits")).data, expected.data)


def test_cancelled_batch_keeps_finished_files_and_resumes(
    batch_widget, wait_until_idle, tmp_path, monkeypatch
):
    is_second_file_started, is_cancelled, get_planner = (
        threading.Event(),
        threading.Event(),
        batch.get_planner,
    )

    def block_at_second_file(operation):
        if (tmp_path / "out" / INPUT_NAMES[0]).exists():
            is_second_file_started.set()
            is_cancelled.wait(60)
        return get_planner(operation)

    monkeypatch.setattr(batch, "get_planner", block_at_second_file)
    batch_widget.run_button.native.click()
    assert is_second_file_started.wait(120)
    batch_widget.update_controls()
    assert batch_widget.progress_bar.value == 333
    batch_widget.cancel_button.native.click()
    is_cancelled.set()
    assert wait_until_idle(batch_widget) == "Cancelled: 1 done, 2 remaining. Start resumes."
    assert list_statuses(batch_widget) == ["done", "interrupted", "waiting"]
    assert [path.name for path in (tmp_path / "out").rglob("*.*")] == [INPUT_NAMES[0]]

    batch_widget.run_button.native.click()
    assert wait_until_idle(batch_widget) == "Finished: 1 skipped, 2 done."
    batch_widget.existing_results.value = "Overwrite"
    batch_widget.run_button.native.click()
    assert wait_until_idle(batch_widget) == "Finished: 3 done."


def test_batch_writes_requested_error_maps_with_given_axes(
    open_widget, wait_until_idle, two_channel_stack, tmp_path
):
    (tmp_path / "raw").mkdir()
    pixels = two_channel_stack.data[0]
    ll.write(tmp_path / "raw" / "a.ome.tif", ll.Stack(pixels, "TYX"))
    open_widget("Denoise").extra_layers.checkboxes["return_std"].value = True
    widget = open_widget("Batch")
    widget.input_directory.value, widget.output_directory.value = tmp_path / "raw", tmp_path / "out"
    widget.axes.value = "CYX"
    widget.run_button.native.click()
    assert wait_until_idle(widget) == "Finished: 1 done."
    (error_path,) = set((tmp_path / "out").iterdir()) - {tmp_path / "out" / "a.ome.tif"}
    assert_array_equal(ll.read(error_path).data, ll.denoise(pixels, axes="CYX", return_std=True)[1])


def test_batch_rejects_missing_directory_and_overwriting_its_input(batch_widget, wait_until_idle, tmp_path):
    batch_widget.output_directory.value, batch_widget.existing_results.value = tmp_path / "raw", "Overwrite"
    batch_widget.run_button.native.click()
    assert "input" in wait_until_idle(batch_widget) and batch_widget.status_label.is_error
    batch_widget.input_directory.value = tmp_path / "missing"
    batch_widget.run_button.native.click()
    assert wait_until_idle(batch_widget) == "Select the directory that contains the images."
