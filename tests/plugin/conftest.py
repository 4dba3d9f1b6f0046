"""Fixtures of the plugin tests: one real viewer, with napari's settings kept out of the home directory."""

import os
import sys
import threading
import time

import numpy as np
import pytest
from napari.settings import get_settings

import lowlight as ll
from lowlight import samples

WIDGET_TIMEOUT_SECONDS = 150
THREAD_TIMEOUT_SECONDS = 60

# Otherwise napari compiles its triangulation for the first Shapes layer.
get_settings(path=None).experimental.triangulation_backend = "Pure python"


def is_lowlight_thread(thread):
    return thread.name.startswith("lowlight")


def list_lowlight_threads():
    return [thread for thread in threading.enumerate() if is_lowlight_thread(thread)]


@pytest.fixture(scope="session", autouse=True)
def discover_plugins():
    from npe2 import PluginManager

    PluginManager.instance().discover()


@pytest.fixture(scope="session")
def session_viewer(request):
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        pytest.fail("the widgets need a display: run the tests under `xvfb-run -a`")
    request.getfixturevalue("qapp")
    import napari

    viewer = napari.Viewer()
    viewer.window.resize(1366, 730)
    yield viewer
    viewer.close()


@pytest.fixture
def wait_for_threads(qtbot):
    """A function that runs the event loop until all of Lowlight's threads have ended."""
    from lowlight.plugin.workers import get_thread_pool

    def are_threads_finished():
        return not get_thread_pool().activeThreadCount() and not list_lowlight_threads()

    return lambda: qtbot.waitUntil(are_threads_finished, timeout=1000 * THREAD_TIMEOUT_SECONDS)


@pytest.fixture
def viewer(session_viewer, wait_for_threads):
    """The empty viewer. pytest-qt fails a test in which a slot raises, and no thread may outlive the test."""
    yield session_viewer
    session_viewer.window.remove_dock_widget("all")
    session_viewer.layers.clear()
    session_viewer.canvas.grid.enabled = False
    session_viewer.dims.ndisplay, session_viewer.theme = 2, "dark"
    get_settings().experimental.async_ = False
    wait_for_threads()


@pytest.fixture
def join_threads():
    """A function that joins Lowlight's threads, for tests without an event loop."""

    def join_all():
        for thread in list_lowlight_threads():
            thread.join()

    return join_all


@pytest.fixture
def viewer_model(join_threads):
    """A viewer with no display."""
    from napari.components import ViewerModel

    viewer = ViewerModel()
    yield viewer
    viewer.layers.clear()
    join_threads()


@pytest.fixture
def open_widget(viewer):
    """A function that opens a widget by its name in the installed manifest, as napari's menu does."""
    return lambda name: viewer.window.add_plugin_dock_widget("napari-lowlight", name)[1]


@pytest.fixture
def wait_until_idle(qapp):
    """A function that runs the event loop until a widget is idle, and returns its status text."""

    def wait_for_widget(widget):
        deadline = time.monotonic() + WIDGET_TIMEOUT_SECONDS
        while True:
            qapp.processEvents()
            if not widget.is_busy:
                return widget.status_label.text()
            assert time.monotonic() < deadline, f"the widget is still busy after {WIDGET_TIMEOUT_SECONDS} s"
            time.sleep(0.01)

    return wait_for_widget


@pytest.fixture
def run_widget(wait_until_idle):
    """A function that presses Run, and fails unless the widget adds a result."""

    def press_run(widget):
        widget.run_button.native.click()
        status = wait_until_idle(widget)
        assert status.startswith("Added"), status

    return press_run


@pytest.fixture
def run_copied_code():
    """A function that copies a widget's call, and runs it as the console would."""
    from qtpy.QtWidgets import QApplication

    def copy_and_execute(widget):
        widget.copy_button.native.click()
        exec(QApplication.clipboard().text(), {"viewer": widget.viewer})

    return copy_and_execute


@pytest.fixture(scope="session")
def two_channel_stack(cells):
    """A ZCYX image with optics and a position. Its channels have the gains 1 and 4."""
    photons = np.stack([cells[:48, :56], cells[64:112, 80:136]]) - 80.0
    counts = np.random.default_rng(0).poisson(np.broadcast_to(photons, (2, *photons.shape)))
    optics = {"na": 1.2, "immersion_index": 1.333, "emission": [0.46, 0.61], "modality": "widefield"}
    metadata = {"channel_names": ["DAPI", "actin"], "optics": optics, "position": {"Z": 3, "Y": 40, "X": -7}}
    pixels = (counts * np.array([1, 4])[:, None, None]).astype(np.uint16)
    return ll.Stack(pixels, "ZCYX", (0.3, 1, 0.1, 0.1), ("um", "", "um", "um"), metadata)


@pytest.fixture(scope="session")
def two_channel_path(two_channel_stack, tmp_path_factory):
    path = tmp_path_factory.mktemp("channels") / "embryo.ome.tif"
    ll.write(path, two_channel_stack)
    return path


@pytest.fixture(scope="session")
def cells():
    return samples.cells().data[120:248, 100:260].copy()


@pytest.fixture(scope="session")
def read_frame_indices():
    """The indices of the frames that have been read from `movie`."""
    return []


@pytest.fixture(scope="session")
def movie(read_frame_indices):
    """A lazy movie of 2,000 small frames."""
    import dask.array as da

    def generate_frame(block_id=None):
        read_frame_indices.append(block_id[0])
        expected_photons = np.linspace(2, 60, 48)[:, None] + np.zeros((1, 48, 40))
        return np.random.default_rng(block_id[0]).poisson(expected_photons).astype(np.uint16)

    chunks, meta = ((1,) * 2000, (48,), (40,)), np.empty((0, 0, 0), np.uint16)
    return da.map_blocks(generate_frame, chunks=chunks, dtype=np.uint16, meta=meta)


class BlockingImage:
    """Lazy pixels whose reads block on Lowlight's threads, from `start_blocked` until `unblock_reads`."""

    def __init__(self):
        import dask.array as da

        self._unblocked, self._read_started = threading.Event(), threading.Event()
        self.pixels = ll.simulate(np.linspace(2, 80, 96) * np.ones((96, 1)), samples.CAMERA)
        self.data = da.from_array(self.pixels, name=False).map_blocks(
            lambda block: self._read_block(block),
            meta=np.empty((0, 0), np.float32),
            name=f"blocking-{id(self)}",
        )
        self._unblocked.set()

    def _read_block(self, block):
        if is_lowlight_thread(threading.current_thread()):
            self._read_started.set()
            self._unblocked.wait(THREAD_TIMEOUT_SECONDS)
        return block

    def start_blocked(self, start_job):
        """Call `start_job`, and return when the job is blocked in a read."""
        self._unblocked.clear()
        start_job()
        assert self._read_started.wait(THREAD_TIMEOUT_SECONDS)

    def unblock_reads(self):
        self._unblocked.set()


@pytest.fixture
def blocking_image():
    image = BlockingImage()
    yield image
    image.unblock_reads()
