"""Latency of the napari widgets, and memory use while scrolling through a lazy movie.

    xvfb-run -a python benchmarks/plugin.py

Run it twice after installing, because the first run compiles the kernels. `--quick` is only a smoke test.
"""

import argparse
import statistics
import time
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import napari
import psutil
from napari.settings import get_settings
from qtpy import API_NAME
from qtpy.QtCore import QEventLoop, Qt, QTimer

PLUGIN_NAME = "napari-lowlight"
TARGET_STALL_SECONDS = 0.2


class Timing(NamedTuple):
    seconds: float
    max_stall_seconds: float
    """The longest interval in which the event loop was blocked."""


class EventLoopMonitor:
    """Runs the Qt event loop and measures its responsiveness with a 5 ms timer."""

    def __init__(self):
        self.timer = QTimer()
        self.timer.setTimerType(Qt.TimerType.PreciseTimer)
        self.timer.setInterval(5)

    def measure_action(self, start_action, is_finished):
        """Call `start_action`, run the event loop until `is_finished()` is true, and return the `Timing`."""
        event_loop, timestamps = QEventLoop(), [time.perf_counter()]

        def record_timestamp():
            timestamps.append(time.perf_counter())
            if is_finished():
                event_loop.quit()

        self.timer.timeout.connect(record_timestamp)
        start_action()
        self.timer.start()
        event_loop.exec()
        self.timer.stop()
        self.timer.timeout.disconnect(record_timestamp)
        return Timing(timestamps[-1] - timestamps[0], max(end - start for start, end in pairwise(timestamps)))

    def process_events(self, seconds):
        deadline = time.perf_counter() + seconds
        self.measure_action(lambda: None, lambda: time.perf_counter() > deadline)


def print_result(name, value, target=None, unit="s"):
    status = "" if target is None else f"target {target:g} {unit}: {'met' if value <= target else 'MISSED'}"
    print(f"{name:<58}{value:8.2f} {unit:<4}{status}", flush=True)


def print_stall(name, timing):
    print_result(f"longest stall: {name}", timing.max_stall_seconds, TARGET_STALL_SECONDS)


def open_widget(viewer, monitor, name, print_time=False):
    viewer.window.remove_dock_widget("all")
    widget = None

    def add_widget():
        nonlocal widget
        _, widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, name)

    timing = monitor.measure_action(add_widget, lambda: widget.visible)
    if print_time:
        print_result(f"open {name}", timing.seconds, 1)
    return widget


def measure_operation(monitor, widget, start_action=None):
    timing = monitor.measure_action(start_action or widget.run_operation, lambda: not widget.is_busy)
    if widget.status_label.is_error:
        raise SystemExit(widget.status_label.text())
    return timing


def measure_preview(viewer, monitor, is_quick):
    viewer.open_sample(PLUGIN_NAME, "cells")
    widget = open_widget(viewer, monitor, "Denoise")
    timing = measure_operation(monitor, widget, widget.preview_checkbox.native.click)
    print_result("first preview of 512 x 512, noise estimation included", timing.seconds)
    print_stall("first preview", timing)
    strengths = [1.05 + 0.05 * index for index in range(1 if is_quick else 7)]
    durations = [
        measure_operation(monitor, widget, partial(setattr, widget.strength, "value", strength)).seconds
        for strength in strengths
    ]
    print_result("preview after a change of strength (median)", statistics.median(durations), 0.5)
    print_stall("Denoise, 512 x 512", measure_operation(monitor, widget))
    widget = open_widget(viewer, monitor, "Estimate noise")
    print_stall("Estimate noise", measure_operation(monitor, widget))
    show_plot = partial(widget.result_tabs.setCurrentWidget, widget.result_tabs.plot_by_title["Plot"])
    print_stall("plot of the estimate", measure_operation(monitor, widget, show_plot))


def measure_movie_scrolling(viewer, monitor, is_quick):
    plane_count = 3 if is_quick else 200
    viewer.open_sample(PLUGIN_NAME, "movie")
    widget = open_widget(viewer, monitor, "Denoise")
    monitor.process_events(0.5)
    process = psutil.Process()
    initial_rss = peak_rss = process.memory_info().rss
    timing = measure_operation(monitor, widget)
    first_plane_seconds = timing.seconds
    if len(viewer.layers) == 1:
        print(f"The widget requested confirmation: {widget.status_label.text()}")
        first_plane_seconds += measure_operation(monitor, widget, widget.proceed_button.native.click).seconds
    print_result("first denoised plane of the 100 GB movie", first_plane_seconds, 3)
    print_stall("Denoise, movie", timing)
    start_time, first_index = time.perf_counter(), viewer.dims.current_step[0]
    for plane_index in range(first_index, first_index + plane_count):
        viewer.dims.set_current_step(0, plane_index)
        monitor.process_events(0)
        peak_rss = max(peak_rss, process.memory_info().rss)
    print_result("scrolling, planes per second", plane_count / (time.perf_counter() - start_time), unit="/s")
    print_result(f"peak additional memory over {plane_count} planes", (peak_rss - initial_rss) / 1e9, 1, "GB")


def measure_cancellation(viewer, monitor, is_quick):
    viewer.open_sample(PLUGIN_NAME, "volume")
    for name in ("Denoise", "Deconvolve", "Estimate noise"):
        widget, run_seconds, latencies = open_widget(viewer, monitor, name), 1, []
        if not is_quick:
            timing = measure_operation(monitor, widget)
            run_seconds = timing.seconds
            print_stall(f"{name}, 32 x 192 x 192", timing)
        for progress_fraction in (0.1,) if is_quick else (0.1, 0.3, 0.5, 0.7):
            widget.run_operation()
            job = widget.runner.job
            monitor.process_events(progress_fraction * run_seconds)
            timing = monitor.measure_action(widget.cancel_operation, lambda job=job: job.is_finished)
            latencies.append(timing.seconds)
        print_result(f"cancellation latency: {name} (maximum)", max(latencies), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    is_quick = parser.parse_args().quick
    get_settings(path=None)  # neither reads nor writes the user's preferences
    viewer = napari.Viewer()
    viewer.window.resize(1366, 730)
    print(f"napari {napari.__version__}, {API_NAME}")
    monitor = EventLoopMonitor()
    monitor.process_events(1)
    for name in ("Denoise", "Deconvolve", "Estimate noise", "Simulate noise", "Batch"):
        open_widget(viewer, monitor, name, print_time=True)
    monitor.process_events(2)  # simulates a user's idle time, in which the widget preloads modules
    viewer.window.remove_dock_widget("all")
    for run_benchmark in (measure_preview, measure_movie_scrolling, measure_cancellation):
        run_benchmark(viewer, monitor, is_quick)
        viewer.layers.clear()
    viewer.close()


if __name__ == "__main__":
    main()
