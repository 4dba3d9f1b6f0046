"""An interrupted run causes no crash, leaked thread or stale result, and the widget remains usable."""

import logging
import threading

import dask.array as da
import numpy as np
import pytest
from napari.settings import get_settings
from numpy.testing import assert_array_equal

import lowlight as ll
from lowlight.core.diagnostics import logger
from lowlight.plugin import layer_specs, result_layers, results

pytestmark = pytest.mark.filterwarnings("ignore::lowlight.LowlightWarning")

INTERRUPTIONS = {
    "cancel": lambda widget: widget.cancel_button.native.click(),
    "remove the layer": lambda widget: widget.viewer.layers.clear(),
    "replace its data": lambda widget: setattr(widget.image.layer, "data", np.ones((96, 96))),
    "close the dock": lambda widget: widget.native.parent().destroyOnClose(),
}


def finish_blocked_job(blocking_image, wait_for_threads, qtbot):
    """Let the job end, and process the signals that it emitted."""
    blocking_image.unblock_reads()
    wait_for_threads()
    qtbot.wait(50)


@pytest.mark.parametrize(
    ("action", "interruption"),
    [
        *(("run", interruption) for interruption in INTERRUPTIONS),
        ("preview", "cancel"),
        ("preview", "replace its data"),
        ("save", "cancel"),
        ("save", "replace its data"),
        ("estimate", "remove the layer"),
    ],
)
def test_interrupted_job_leaves_no_layer_metadata_or_file(
    viewer, open_widget, blocking_image, wait_for_threads, qtbot, tmp_path, action, interruption
):
    source = viewer.add_image(blocking_image.data)
    widget = open_widget("Estimate noise" if action == "estimate" else "Denoise")
    start_functions = {
        "preview": lambda: widget.preview_checkbox.native.click(),
        "save": lambda: widget.save_result(tmp_path / "a.tif"),
    }
    blocking_image.start_blocked(start_functions.get(action, widget.run_operation))
    INTERRUPTIONS[interruption](widget)
    assert not widget.get_active_job()
    if action == "preview":
        widget.preview_checkbox.value = False
    finish_blocked_job(blocking_image, wait_for_threads, qtbot)
    assert set(viewer.layers) <= {source} and "noise_models" not in source.metadata
    assert not list(tmp_path.iterdir())


def test_cancelled_estimate_reads_no_further_pixels(viewer, open_widget, wait_for_threads):
    read_channels, read_started, is_cancelled = [], threading.Event(), threading.Event()

    def read_channel(block, block_id=None):
        if threading.current_thread().name.startswith("lowlight"):
            read_channels.append(block_id[0])
            read_started.set()
            is_cancelled.wait(60)
        return block

    pixels = da.from_array(np.random.default_rng(0).poisson(20, (3, 48, 48)), chunks=(1, 48, 48))
    viewer.add_image(pixels.map_blocks(read_channel, meta=pixels._meta), metadata={"axes": "CYX"})
    widget = open_widget("Estimate noise")
    widget.run_operation()
    assert read_started.wait(60)
    widget.cancel_button.native.click()
    is_cancelled.set()
    wait_for_threads()
    assert set(read_channels) == {0} and widget.status_label.text() == "Cancelled."


def test_settings_change_cancels_run_and_applies_to_next_run(
    viewer, open_widget, blocking_image, wait_until_idle
):
    viewer.add_image(blocking_image.data)
    widget = open_widget("Denoise")
    blocking_image.start_blocked(widget.run_operation)
    widget.strength.value = 2
    assert "Stopped" in widget.status_label.text()
    widget.run_operation()
    blocking_image.unblock_reads()
    wait_until_idle(widget)
    _, result = viewer.layers
    assert_array_equal(np.asarray(result.data), ll.denoise(blocking_image.pixels, strength=2))


def test_run_ignores_second_start_and_irrelevant_changes(
    viewer, open_widget, blocking_image, wait_until_idle
):
    source = viewer.add_image(blocking_image.data)
    widget = open_widget("Denoise")
    blocking_image.start_blocked(widget.run_operation)
    widget.run_operation()
    assert not widget.run_button.enabled
    source.name, source.colormap = "renamed", "magma"
    viewer.add_image(np.ones((4, 4)))
    viewer.layers.move(1, 0)
    blocking_image.unblock_reads()
    assert wait_until_idle(widget).startswith("Added")
    assert len(viewer.layers) == 3 and widget.image.layer is source
    assert (viewer.layers[2].name, viewer.layers[2].colormap.name) == ("renamed denoised", "magma")


@pytest.mark.parametrize("use_close_button", [False, True])
def test_closing_viewer_cancels_job(
    session_viewer, blocking_image, wait_for_threads, qtbot, use_close_button
):
    import napari

    viewer = napari.Viewer(show=False)
    viewer.add_image(blocking_image.data)
    _, widget = viewer.window.add_plugin_dock_widget("napari-lowlight", "Denoise")
    blocking_image.start_blocked(widget.run_operation)
    job = widget.runner.job
    widget.native.window().close() if use_close_button else viewer.close()
    qtbot.waitUntil(lambda: job.is_cancelled, timeout=60_000)
    finish_blocked_job(blocking_image, wait_for_threads, qtbot)
    assert len(viewer.layers) == use_close_button


@pytest.mark.parametrize("removed", ["source", "preview", "dock"])
def test_preview_ends_when_source_preview_or_dock_is_removed(
    viewer, open_widget, wait_until_idle, cells, qtbot, removed
):
    source = viewer.add_image(cells)
    widget = open_widget("Denoise")
    widget.preview_checkbox.value = True
    wait_until_idle(widget)
    assert len(viewer.layers) == 2
    if removed == "dock":
        widget.native.parent().destroyOnClose()
    else:
        viewer.layers.pop(removed == "preview")
    assert not widget.preview_checkbox.value
    del widget
    qtbot.waitUntil(lambda: list(viewer.layers) == [source] * (removed != "source"), timeout=5000)


def test_error_is_shown_and_widget_remains_usable(
    viewer, open_widget, wait_until_idle, cells, tmp_path, caplog
):
    widget = open_widget("Denoise")
    widget.run_operation()
    assert "Open an image" in wait_until_idle(widget)
    viewer.add_image(cells)
    (tmp_path / "model.json").write_text("not a model")
    widget.noise.source.value, widget.noise.file.value = "From a file", tmp_path / "model.json"
    widget.run_operation()
    assert "model.json" in wait_until_idle(widget)
    widget.noise.source.value = "Automatic"
    widget.save_result(tmp_path / "missing" / "a.tif")
    assert "does not exist" in wait_until_idle(widget)
    with caplog.at_level(logging.ERROR):
        widget.start_job(None, lambda job: 1 / 0, print)
        assert "ZeroDivisionError" in wait_until_idle(widget)
    widget.run_button.native.click()
    assert wait_until_idle(widget).startswith("Added") and len(viewer.layers) == 2


def test_compilation_message_appears_in_status(viewer, open_widget, blocking_image, qtbot):
    viewer.add_image(blocking_image.data)
    widget = open_widget("Denoise")
    blocking_image.start_blocked(widget.run_operation)
    logger.info("Compiling.")
    qtbot.waitUntil(lambda: widget.status_label.text() == "Compiling.", timeout=60_000)
    blocking_image.unblock_reads()


@pytest.mark.parametrize("button_name", ["proceed_button", "async_button", None])
def test_slow_result_requires_confirmation_before_layer_is_added(
    viewer, open_widget, wait_until_idle, movie, monkeypatch, button_name
):
    monkeypatch.setattr(result_layers, "MAX_SLICE_LATENCY", 0)
    viewer.add_image(movie)
    widget = open_widget("Denoise")
    widget.run_operation()
    assert "freeze" in wait_until_idle(widget) and "Save to file" in widget.status_label.text()
    assert len(viewer.layers) == 1 and not get_settings().experimental.async_
    if button_name is None:  # A change of settings invalidates the pending confirmation.
        widget.strength.value = 2
    getattr(widget, button_name or "proceed_button").native.click()
    wait_until_idle(widget)
    assert len(viewer.layers) == (2 if button_name else 1)
    assert get_settings().experimental.async_ == (button_name == "async_button")


def test_large_3d_view_requires_confirmation_before_job_start_functions(viewer, open_widget, monkeypatch):
    monkeypatch.setattr(results, "MAX_EAGER_VOXELS", 100)
    viewer.add_image(np.ones((8, 8, 8)))
    viewer.dims.ndisplay = 3
    widget = open_widget("Denoise")
    widget.run_operation()
    assert "3-D view" in widget.status_label.text() and not widget.get_active_job()


def test_visible_plane_is_computed_before_lazy_layer_is_added(
    viewer, open_widget, wait_until_idle, movie, monkeypatch
):
    monkeypatch.setattr(result_layers, "MAX_SLICE_LATENCY", 1e9)
    viewer.add_image(movie)
    widget = open_widget("Denoise")
    cache_states, add_layers = [], layer_specs.add_layers

    def record_cache_state(viewer, source, layers, preview):
        cache_states.append(layers.caches[0].has_window(np.s_[77:78, :, :]))
        return add_layers(viewer, source, layers, preview)

    monkeypatch.setattr(layer_specs, "add_layers", record_cache_state)
    widget.preview_checkbox.value = True
    wait_until_idle(widget)
    widget.run_operation()
    viewer.dims.set_current_step(0, 77)
    wait_until_idle(widget)
    assert cache_states == [True] and len(viewer.layers) == 2
    assert_array_equal(viewer.layers[1].data[77].compute(), ll.denoise(movie)[77].compute())
