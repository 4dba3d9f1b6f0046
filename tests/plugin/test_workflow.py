"""Channels, selection, comparison, and the fields and descriptions of a restoration, in a real viewer."""

import dask.array as da
import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from qtpy.QtCore import QPoint, QRect

import lowlight as ll
from lowlight import plugin
from lowlight.api.denoise import plan_denoise
from lowlight.api.quality import assess_quality
from lowlight.plugin.requests import evaluate_option

pytestmark = pytest.mark.filterwarnings("ignore::lowlight.LowlightWarning")


@pytest.fixture
def channels(viewer, two_channel_path):
    return viewer.open(two_channel_path, plugin="napari-lowlight")


@pytest.fixture(scope="module")
def denoised_stack(two_channel_stack):
    return ll.denoise(two_channel_stack)


@pytest.fixture(scope="module")
def hot_frame():
    frame = np.random.default_rng(0).poisson(np.linspace(10, 40, 64), (64, 64)).astype(np.float32)
    frame[40, 50], frame[10, 10] = 900, np.nan
    return frame


def list_visible_layers(viewer):
    return [layer for layer in viewer.layers if layer.visible]


def test_one_run_restores_every_channel(
    viewer, channels, open_widget, run_widget, run_copied_code, denoised_stack
):
    widget = open_widget("Denoise")
    run_widget(widget)
    results = list_visible_layers(viewer)
    assert [layer.name for layer in results] == ["embryo DAPI denoised", "embryo actin denoised"]
    assert [layer.colormap.name for layer in results] == ["blue", "red"]
    assert_array_equal(np.stack([layer.data for layer in results], 1), denoised_stack.data)
    assert "estimated" in widget.summary_label.text()
    assert "DAPI: gain" in widget.result_tabs.noise_page.text_label.text()

    run_copied_code(widget)
    assert list_visible_layers(viewer) == list(viewer.layers[-2:])  # Earlier results would be added to them.
    assert_array_equal(viewer.layers[-1].data, results[1].data)
    widget.image.value, widget.all_channels.value = channels[1], False
    run_widget(widget)
    assert len(viewer.layers) == 7
    assert_array_equal(viewer.layers[-1].data, ll.denoise(plugin.as_stack(channels[1])).data)


def test_preview_of_every_channel_becomes_the_result(
    viewer, channels, open_widget, wait_until_idle, run_widget, denoised_stack
):
    widget = open_widget("Denoise")
    widget.preview_checkbox.value = True
    wait_until_idle(widget)
    assert [layer.blending for layer in viewer.layers[2:]] == ["translucent", "additive"]
    run_widget(widget)
    assert_array_equal(np.stack([layer.data for layer in viewer.layers[2:]], 1), denoised_stack.data)


@pytest.mark.parametrize("suffix", [".ome.tif", ".fits"])
def test_one_save_writes_every_channel_with_position_and_error(
    viewer, channels, open_widget, wait_until_idle, two_channel_stack, tmp_path, suffix
):
    widget = open_widget("Denoise")
    widget.extra_layers.checkboxes["return_std"].value = True
    widget.save_result(tmp_path / f"clean{suffix}")
    assert wait_until_idle(widget).startswith("Saved"), widget.status_label.text()
    saved, (expected, std) = (
        ll.read(tmp_path / f"clean{suffix}"),
        ll.denoise(two_channel_stack, return_std=True),
    )
    assert (saved.axes, saved.metadata["channel_names"]) == ("ZCYX", ["DAPI", "actin"])
    assert saved.metadata["position"] == two_channel_stack.metadata["position"]
    assert_array_equal(saved.data, expected.data)
    is_fits = suffix == ".fits"
    saved_std = (
        fits.getdata(tmp_path / "clean.fits", "ERR")
        if is_fits
        else ll.read(tmp_path / "clean error.ome.tif").data
    )
    assert_array_equal(saved_std, std.data)
    assert_array_equal(viewer.layers[3].data, expected.data[:, 1])
    assert_allclose(viewer.layers[5].data, std.data[:, 1], rtol=1e-6)
    if not is_fits:  # The dialog confirms overwriting only for the result.
        widget.save_result(tmp_path / "clean.ome.tif")
        assert "already exists" in wait_until_idle(widget)


def test_estimate_stores_a_model_on_every_channel(channels, open_widget, wait_until_idle, two_channel_stack):
    widget = open_widget("Estimate noise")
    widget.run_operation()
    wait_until_idle(widget)
    assert [layer.metadata["noise_models"][0] for layer in channels] == ll.estimate_noise(
        two_channel_stack
    ).models


def test_widget_follows_selection_and_maps_results_to_their_source(
    viewer, open_widget, run_widget, hot_frame
):
    first = viewer.add_image(hot_frame, name="first")
    widget = open_widget("Denoise")
    second = viewer.add_image(hot_frame[::-1], name="second")
    assert widget.image.layer is second
    viewer.add_image(hot_frame, name="variance", visible=False)
    viewer.add_image(hot_frame, name="measured PSF")
    run_widget(widget)
    assert widget.image.layer is second and widget.summary_label.text()
    viewer.layers.selection.active = first
    assert widget.image.layer is first and not widget.result_tabs.isVisible()
    viewer.layers.selection.active = viewer.layers["second denoised"]
    assert widget.image.layer is second


def test_long_layer_name_keeps_its_end(viewer, open_widget, qtbot):
    viewer.add_image(np.ones((8, 8)), name="2027-01-07 a long name of an experiment " * 3 + "DAPI")
    combo_box = open_widget("Denoise").image.native
    qtbot.wait(20)
    text = combo_box.currentText()
    assert text.startswith("…") and text.endswith("experiment DAPI")
    assert combo_box.fontMetrics().horizontalAdvance(text) < combo_box.width()


@pytest.mark.parametrize("is_reordered", [False, True])
def test_compare_shows_input_beside_result_and_restores_the_view(
    viewer, channels, open_widget, run_widget, is_reordered
):
    widget = open_widget("Denoise")
    assert not widget.compare_checkbox.enabled
    points = viewer.add_points(ndim=3)
    run_widget(widget)
    results, grid, camera = list(viewer.layers[-2:]), viewer.canvas.grid, viewer.scene.camera
    if is_reordered:
        viewer.layers.reverse()
    camera.zoom, camera.center = 50, (0, 42, -5)
    widget.compare_checkbox.native.click()
    for column, layers in enumerate((channels, results)):
        assert [viewer.layers[index] for index in grid.contents_at((0, column), viewer.layers)] == layers
    assert (camera.zoom, camera.center[1:]) == (25, (42, -5))
    widget.compare_checkbox.native.click()
    assert not grid.enabled and set(list_visible_layers(viewer)) == {points, *results}
    widget.compare_checkbox.native.click()
    viewer.add_shapes(ndim=3)
    assert not grid.enabled and not widget.compare_checkbox.value


def test_automatic_psf_needs_no_input_and_is_described_in_physical_terms(
    viewer, channels, open_widget, run_widget, two_channel_stack
):
    widget = open_widget("Deconvolve")
    assert widget.psf.hint.text() == "From the file: widefield, NA 1.2 water, 460, 610 nm."
    widget.extra_layers.checkboxes["show_psf"].value = True
    widget.method.value, widget.iterations.value = "richardson_lucy", "2"
    run_widget(widget)
    expected = ll.deconvolve(two_channel_stack, method="richardson_lucy", iterations=2)
    assert_array_equal(np.stack([layer.data for layer in viewer.layers[2:4]], 1), expected.data)
    blue_psf, red_psf = viewer.layers[4:]
    assert blue_psf.name == "embryo DAPI PSF" and blue_psf.data.max() > red_psf.data.max()
    assert (
        "actin: PSF width (FWHM)" in widget.summary_label.text()
        and "nm lateral" in widget.summary_label.text()
    )
    assert widget.psf.source.value == "Automatic"  # The new PSF layers are not taken as input.


@pytest.mark.parametrize(
    ("label", "name", "parameters"),
    [
        ("Widefield", "widefield", {}),
        ("Two-photon", "two_photon", {"excitation": 920}),
        ("Light sheet", "light_sheet", {"sheet_thickness": 2}),
        ("Spinning disk", "spinning_disk", {"excitation": 405, "pinhole_spacing": 4}),
    ],
)
def test_optics_fields_are_in_sight_and_build_the_model(
    channels, open_widget, two_channel_stack, label, name, parameters
):
    widget = open_widget("Deconvolve")
    widget.psf.source.value = label
    widget.psf.media["immersion_index"].value, widget.psf.media["sample_index"].value = "Glycerol", "Other"
    for key, value in (parameters := parameters | {"sample_index": 1.44, "depth": 2}).items():
        assert widget.psf.parameters[key].native.isVisibleTo(widget.native)
        widget.psf.parameters[key].value = str(value)
    expected = ll.psf.model(name, two_channel_stack, immersion_index=1.47, **parameters)
    assert_array_equal(evaluate_option(widget.build_request().options["psf"]).data, expected.data)


def test_deconvolve_fields_reach_the_library(viewer, open_widget, run_widget, run_copied_code, hot_frame):
    viewer.add_image(hot_frame)
    widget = open_widget("Deconvolve")
    widget.psf.source.value, widget.psf.parameters["sigma"].value = "Gaussian", "1.5"
    widget.refine_psf.value, widget.target_fwhm.value, widget.keep_flux.value = False, "2.5", "3"
    widget.fill_missing.value, widget.device.value, widget.mosaic.value = "Leave as NaN", "CPU", "No"
    widget.correct_defects.value = "Correct only…"
    widget.defect_kinds.checkboxes["stripes"].value = False
    options = {
        "refine_psf": False, "target_fwhm": 2.5, "keep_flux": 3, "fill_missing": False, "device": "cpu",
        "mosaic": False, "correct_defects": ["hot_pixels", "cosmic_rays", "fixed_pattern", "scan_offset"],
    }  # fmt: skip
    assert options.items() <= widget.build_request().options.items()
    run_widget(widget)
    assert_allclose(
        viewer.layers[1].data, ll.deconvolve(hot_frame, ll.psf.gaussian(1.5), **options), rtol=1e-4
    )
    widget.psf.source.value, widget.psf.layer.value = "Beads in a layer", viewer.layers[0]
    widget.psf.bead_diameter.value = "0.1"
    assert widget.build_request().options["psf"].keywords == {"bead_diameter": 0.1}


def test_defects_are_reported_shown_and_can_be_left(
    viewer, open_widget, run_widget, run_copied_code, hot_frame
):
    viewer.add_image(hot_frame, name="frame")
    widget = open_widget("Denoise")
    widget.extra_layers.checkboxes["show_defects"].value, widget.fill_missing.value = (
        True,
        "Fill with estimates",
    )
    run_widget(widget)
    _, result, defects = viewer.layers
    assert result.data[40, 50] < 50 and np.isfinite(result.data).all()
    assert defects.visible and np.argwhere(defects.data).tolist() == [[40, 50]]
    assert "pixels replaced: 1" in widget.summary_label.text()
    run_copied_code(widget)
    assert_array_equal(viewer.layers[-1].data, defects.data)
    widget.correct_defects.value = "Correct nothing"
    run_widget(widget)
    assert viewer.layers[-1].data[40, 50] > 200 and "no layer of defects" in widget.status_label.text()


def test_quality_report_is_computed_when_its_tab_is_shown(
    viewer, open_widget, run_widget, wait_until_idle, cells
):
    viewer.add_image(cells)
    widget = open_widget("Denoise")
    run_widget(widget)
    page = widget.result_tabs.quality_page
    assert page.report is None
    widget.result_tabs.setCurrentWidget(page)
    wait_until_idle(widget)
    expected_lines = assess_quality(plan_denoise(cells)).describe()
    assert expected_lines and all(line[1:] in page.text_label.text() for line in expected_lines)


def test_results_stay_in_sight_with_three_widgets_on_a_small_screen(
    viewer, channels, open_widget, run_widget, qtbot
):
    for name in ("Estimate noise", "Deconvolve", "Denoise"):
        widget = open_widget(name)
    widget.expert_section.expand(animate=False)
    run_widget(widget)
    qtbot.wait(50)
    assert widget.native.window().height() <= 768
    for part in (widget.summary_label, widget.status_label, widget.run_button.native):
        assert part.visibleRegion().boundingRect() == QRect(QPoint(0, 0), part.size())


def test_widget_runs_saves_and_scrolls_with_a_distributed_client(
    viewer, open_widget, run_widget, wait_until_idle, cells, tmp_path
):
    from distributed import Client, get_task_stream

    pixels = np.stack([cells[:48, :48], cells[48:96, :48]])
    viewer.add_image(da.from_array(pixels, chunks=(1, 48, 48)))
    widget, expected = open_widget("Denoise"), ll.denoise(pixels)
    with Client(processes=False, n_workers=1, protocol="inproc://", dashboard_address=None):
        run_widget(widget)
        with get_task_stream() as stream:
            assert_array_equal(np.asarray(viewer.layers[1].data[1]), expected[1])
        assert not stream.data  # A worker has no access to the cached tiles.
        assert_array_equal(viewer.layers[1].data.compute(), expected)
        widget.save_result(tmp_path / "clean.ome.zarr")
        assert wait_until_idle(widget).startswith("Saved")
    assert_array_equal(ll.read(tmp_path / "clean.ome.zarr").data, expected)
