"""Make the screenshots of the napari tutorial from the built-in samples.

xvfb-run -a -s "-screen 0 1366x768x24" python docs/scripts/napari_screenshots.py
"""

import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import napari
import numpy as np
from napari.settings import get_settings
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication

import lowlight as ll
from lowlight import samples

IMAGE_DIRECTORY = Path(__file__).parents[1] / "images"
PLUGIN_NAME = "napari-lowlight"


def wait_until_idle(widget):
    """Process events until `widget` has been idle for 20 consecutive polls, so that the window is redrawn."""
    idle_poll_count = 0
    while idle_poll_count < 20:
        QApplication.processEvents()
        idle_poll_count = 0 if widget.is_busy else idle_poll_count + 1
        time.sleep(0.02)


def clear_viewer(viewer, theme):
    viewer.window.remove_dock_widget("all")
    viewer.layers.clear()
    viewer.theme = theme


def open_widgets(viewer, *names):
    """Open the widgets `names` as tabs, and return the last, which is in front."""
    for name in names:
        dock, widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, name)
    dock.parent().resizeDocks([dock], [400], Qt.Orientation.Horizontal)
    wait_until_idle(widget)
    viewer.reset_view()
    return widget


def run_and_compare(widget):
    widget.run_operation()
    wait_until_idle(widget)
    widget.compare_checkbox.value = True
    wait_until_idle(widget)
    widget.viewer.reset_view()


def save_screenshot(widget, name):
    wait_until_idle(widget)
    if widget.status_label.is_error:
        raise SystemExit(widget.status_label.text())
    widget.native.window().grab().save(str(IMAGE_DIRECTORY / f"napari-{name}.webp"), quality=70)


def capture_deconvolution(viewer):
    clear_viewer(viewer, "dark")
    viewer.open_sample(PLUGIN_NAME, "volume")
    widget = open_widgets(viewer, "Denoise", "Deconvolve")
    run_and_compare(widget)
    save_screenshot(widget, "deconvolve")


def capture_denoising(viewer):
    clear_viewer(viewer, "dark")
    frame = samples.stars().data[:320, :200].astype(np.float32)
    frame.flat[np.random.default_rng(0).choice(frame.size, 30)] += 3000  # hot pixels
    viewer.add_image(frame, name="stars", contrast_limits=np.percentile(frame, (1, 99.5)))
    widget = open_widgets(viewer, "Denoise")
    widget.extra_layers.checkboxes["return_std"].value = True
    run_and_compare(widget)
    widget.result_tabs.setCurrentWidget(widget.result_tabs.quality_page)
    save_screenshot(widget, "denoise")


def capture_estimate(viewer):
    clear_viewer(viewer, "light")
    viewer.open_sample(PLUGIN_NAME, "cells")
    widget = open_widgets(viewer, "Estimate noise")
    widget.offset.value = "100"
    widget.run_operation()
    wait_until_idle(widget)
    widget.result_tabs.setCurrentWidget(widget.result_tabs.plot_by_title["Plot"])
    save_screenshot(widget, "estimate")


def capture_batch(viewer):
    clear_viewer(viewer, "dark")
    cells = viewer.open_sample(PLUGIN_NAME, "cells")[0].data
    widget = open_widgets(viewer, "Denoise", "Batch")
    with TemporaryDirectory() as directory, chdir(directory):
        Path("raw").mkdir()
        for index in range(4):
            ll.write(f"raw/cell {index + 1}.ome.tif", cells[128 * index :][:128, 128:384])
        Path("raw/cell 5.ome.tif").touch()
        widget.input_directory.line_edit.value, widget.output_directory.line_edit.value = "raw", "denoised"
        widget.run_operation()
        wait_until_idle(widget)
        widget.table.setCurrentCell(4, 0)
        save_screenshot(widget, "batch")


def main():
    get_settings(path=None)  # does not load or save the user's preferences
    viewer = napari.Viewer()
    viewer.window.resize(1366, 730)
    for capture_screenshot in (capture_denoising, capture_estimate, capture_batch, capture_deconvolution):
        capture_screenshot(viewer)
    viewer.close()


if __name__ == "__main__":
    main()
