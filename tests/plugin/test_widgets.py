"""Each widget in a real viewer, against the Python API."""

import numpy as np
import pytest
from napari.utils.theme import get_theme
from numpy.testing import assert_allclose, assert_array_equal
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QPushButton

import lowlight as ll
from lowlight import samples
from lowlight.core.registry import DECONVOLVERS, DENOISERS, ESTIMATORS
from lowlight.plugin.widgets.fields import NumberField

pytestmark = pytest.mark.filterwarnings("ignore::lowlight.LowlightWarning")
WIDGET_NAMES = ["Denoise", "Deconvolve", "Estimate noise", "Simulate noise"]


@pytest.fixture(scope="module")
def stars():
    return samples.stars().data[:96, :96].copy()


def click_button(button):
    button.native.click()


def is_plot_drawn(widget, title, wait_until_idle):
    plot = widget.result_tabs.plot_by_title[title]
    widget.result_tabs.setCurrentWidget(plot)
    wait_until_idle(widget)
    return not widget.status_label.is_error and not plot.pixmap().isNull()


def test_widgets_are_listed_in_plugins_and_layers_menus(viewer):
    from napari._app_model import get_app_model

    def get_command_names(menu):
        items = get_app_model().menus.get_menu(menu)
        return {item.command.id.rpartition(".")[2] for item in items if hasattr(item, "command")}

    assert get_command_names("napari/plugins/napari-lowlight") == {
        "denoise",
        "deconvolve",
        "estimate",
        "simulate",
        "batch",
    }
    assert get_command_names("napari/layers/filter") >= {"denoise", "deconvolve", "simulate"}
    assert "estimate" in get_command_names("napari/layers/measure")


def test_denoise_run_and_copied_call_match_api(viewer, open_widget, wait_until_idle, run_copied_code, cells):
    viewer.add_image(cells, name='it\'s "a" <b>name</b>\n); import os')
    widget = open_widget("Denoise")
    assert list(widget.method.choices) == list(DENOISERS)
    click_button(widget.run_button)
    assert wait_until_idle(widget).startswith("Added")
    assert_array_equal(viewer.layers[1].data, ll.denoise(cells))
    assert "e⁻/ADU" in widget.summary_label.text()

    widget.strength.value, widget.method.value, widget.keep_flux.value = 1.5, "bm3d", "4"
    widget.noise.source.value = "Camera values"
    widget.noise.gain.value, widget.noise.offset.value, widget.noise.read_noise.value = "0,5", "100", "1.2"
    widget.mask.value = viewer.add_labels(np.eye(*cells.shape, dtype=np.uint8))
    click_button(widget.run_button)
    wait_until_idle(widget)
    run_copied_code(widget)
    camera = ll.NoiseModel.from_datasheet(0.5, 1.2, 100)
    expected = ll.denoise(cells, camera, None, "bm3d", 1.5, 4, mask=np.eye(*cells.shape))
    assert_array_equal(viewer.layers[-2].data, expected)
    assert_array_equal(viewer.layers[-1].data, expected)


def test_preview_tracks_view_and_settings(viewer, open_widget, wait_until_idle, cells, qtbot):
    planes = np.stack([cells, cells[::-1]])
    source = viewer.add_image(planes, scale=(1, 2, 3), translate=(0, 10, 20), rotate=20)
    widget = open_widget("Denoise")
    viewer.scene.camera.zoom = 8
    qtbot.waitUntil(lambda: np.ptp(source.corner_pixels[:, 1]) < 100, timeout=60_000)
    widget.preview_checkbox.value = True
    wait_until_idle(widget)
    fit = widget.result.fit

    for plane, strength in [(0, 1.0), (1, 1.0), (1, 2.0)]:
        viewer.dims.set_current_step(0, plane)
        widget.strength.value = strength
        wait_until_idle(widget)
        _, preview = viewer.layers
        start = np.round(source.world_to_data(preview.data_to_world((0, 0, 0)))).astype(int)
        assert start[0] == plane and preview.data.size < cells.size / 2
        window = tuple(
            slice(index, index + size) for index, size in zip(start, preview.data.shape, strict=True)
        )
        assert (
            np.std(preview.data - ll.denoise(planes, strength=strength)[window]) < 0.3
        )  # The noise's standard deviation is about 8.
    assert widget.result.fit is fit
    assert viewer.layers.selection.active is source and len(widget.image.choices) == 1
    source.contrast_limits = (95, 130)
    assert preview.contrast_limits == source.contrast_limits

    click_button(widget.run_button)
    wait_until_idle(widget)
    assert [layer.name for layer in viewer.layers] == [source.name, f"{source.name} denoised"]
    assert_array_equal(viewer.layers[1].data, ll.denoise(planes, strength=2))
    assert_allclose(viewer.layers[1].data_to_world((1, 3, 4)), source.data_to_world((1, 3, 4)))
    assert viewer.layers[1].visible and widget.image.choices == tuple(viewer.layers)


def test_edited_axes_are_used_and_shared_between_widgets(viewer, open_widget, wait_until_idle, cells):
    pixels = np.stack([cells[:64, shift : shift + 64] for shift in range(4)])
    viewer.add_image(pixels)
    widget, other_widget = open_widget("Denoise"), open_widget("Estimate noise")
    assert widget.axes.value == "QYX" and "guessed" in widget.axes_hint.text()
    widget.axes.value = "TX"
    click_button(widget.run_button)
    assert "names 2 dimensions" in wait_until_idle(widget)
    widget.axes.value = "tyx"
    click_button(widget.run_button)
    wait_until_idle(widget)
    assert_array_equal(viewer.layers[1].data, ll.denoise(pixels, axes="TYX"))
    assert other_widget.axes.value == viewer.layers[0].metadata["axes"] == "TYX"


def test_dictionary_is_plotted_saved_and_loaded(
    viewer, open_widget, wait_until_idle, run_copied_code, cells, tmp_path
):
    viewer.add_image(cells[:64, :64])
    widget = open_widget("Denoise")
    widget.method.value = "ksvd"
    click_button(widget.run_button)
    wait_until_idle(widget)
    assert is_plot_drawn(widget, "Atoms", wait_until_idle)
    widget.save_dictionaries(tmp_path / "atoms.json")
    learned = ll.Dictionary.load(tmp_path / "atoms.json")
    assert [learned] == ll.Dictionary.recorded(viewer.layers[1].metadata["lowlight"])

    widget.image.value = viewer.add_image(cells[64:, 64:])
    widget.dictionary.value = tmp_path / "atoms.json"
    run_copied_code(widget)
    expected = ll.denoise(cells[64:, 64:], method={"name": "ksvd", "dictionary": learned})
    assert_array_equal(viewer.layers[-1].data, expected)


def test_deconvolve_selects_psf_layer_and_plots_psf(viewer, open_widget, wait_until_idle, stars):
    widget = open_widget("Deconvolve")
    assert list(widget.method.choices) == list(DECONVOLVERS)
    viewer.add_image(stars, name="stars")
    psf = viewer.add_image(samples.stars_psf().data, name="stars PSF")
    widget.residual.value = True
    click_button(widget.run_button)
    assert wait_until_idle(widget).startswith("Added")
    assert_array_equal(viewer.layers[2].data, ll.deconvolve(stars, ll.Stack(psf.data, "YX")))
    assert 0.8 < viewer.layers[3].data.std() < 1.3
    assert is_plot_drawn(widget, "PSF", wait_until_idle)
    assert "Convergence" not in widget.result_tabs.plot_by_title


def test_deconvolve_plots_learned_atoms(viewer, open_widget, wait_until_idle, cells):
    viewer.add_image(cells[:32, :32])
    widget = open_widget("Deconvolve")
    widget.psf.source.value, widget.psf.parameters["sigma"].value = "Gaussian", "1"
    widget.method.value, widget.iterations.value = "framelet_dictionary", "3"
    click_button(widget.run_button)
    assert wait_until_idle(widget).startswith("Added")
    assert is_plot_drawn(widget, "Atoms", wait_until_idle)
    expected = ll.deconvolve(cells[:32, :32], ll.psf.gaussian(1), method="framelet_dictionary", iterations=3)
    assert_allclose(viewer.layers[1].data, expected, rtol=1e-4)


def test_deconvolve_accepts_psf_from_model_file_and_stars(
    viewer, open_widget, wait_until_idle, run_copied_code, tmp_path
):
    star_field = samples.stars().data[:320, :320]
    viewer.add_image(star_field, scale=(0.1, 0.1), units=("um", "um"), metadata={"optics": {"na": 0.8}})
    stack = ll.Stack(star_field, "YX", (0.1, 0.1), ("um", "um"), {"optics": {"na": 0.8}})
    ll.write(tmp_path / "psf.fits", samples.stars_psf().data)
    widget = open_widget("Deconvolve")
    assert "lacks Emission (nm)" in widget.psf.hint.text()
    widget.psf.source.value = "Widefield"
    assert widget.psf.parameters["na"].native.placeholderText().startswith("0.8")
    click_button(widget.run_button)
    assert "Emission (nm)" in wait_until_idle(widget)

    widget.psf.parameters["emission"].value, widget.psf.parameters["fwhm"].value = "520", "4"
    widget.psf.file.value, widget.psf.layer.value = tmp_path / "psf.fits", viewer.layers[0]
    widget.method.value, widget.iterations.value, widget.background.value = "richardson_lucy", "2", "120"
    widget.refine_psf.value, widget.correct_defects.value = False, "Correct nothing"
    options = {"iterations": 2, "background": 120, "refine_psf": False, "correct_defects": False}
    for source, psf in {
        "Widefield": ll.psf.model("widefield", stack, emission=0.52),
        "Moffat": ll.psf.moffat(4),
        "From a file": ll.read(tmp_path / "psf.fits"),
        "Stars in a layer": ll.psf.from_stars(stack),
    }.items():
        widget.psf.source.value = source
        click_button(widget.run_button)
        assert wait_until_idle(widget).startswith("Added")
        run_copied_code(widget)
        expected = ll.deconvolve(stack, psf, method="richardson_lucy", **options).data
        for layer in viewer.layers[-2:]:
            assert_allclose(layer.data, expected, rtol=1e-4)


def test_estimate_stores_plots_and_saves_model(
    viewer, open_widget, wait_until_idle, run_copied_code, cells, tmp_path
):
    source = viewer.add_image(cells, metadata={"header_gain": 0.47})
    denoise_widget, widget = open_widget("Denoise"), open_widget("Estimate noise")
    assert list(widget.method.choices) == list(ESTIMATORS)
    widget.offset.value = "100"
    click_button(widget.run_button)
    wait_until_idle(widget)
    fit = ll.estimate_noise(cells, offset=100)
    assert source.metadata["noise_models"] == fit.models
    assert all(text in widget.summary_label.text() for text in ("ADU/e⁻", "95 %", "header states 0.47"))
    assert is_plot_drawn(widget, "Plot", wait_until_idle)
    for theme in ("light", "dark"):
        viewer.theme = theme
        wait_until_idle(widget)
        assert (
            widget.result_tabs.currentWidget().pixmap().toImage().pixelColor(0, 0).getRgb()[:3]
            == get_theme(theme).background.as_rgb_tuple()
        )
    widget.save_noise_models(tmp_path / "camera.json")
    wait_until_idle(widget)
    assert ll.NoiseModel.load(tmp_path / "camera.json") == fit.model

    run_copied_code(denoise_widget)
    denoise_widget.noise.source.value, denoise_widget.noise.file.value = (
        "From a file",
        tmp_path / "camera.json",
    )
    click_button(denoise_widget.run_button)
    wait_until_idle(denoise_widget)
    for layer in viewer.layers[1:]:
        assert_array_equal(layer.data, ll.denoise(cells, fit.model))
    assert len(viewer.layers) == 3


def test_estimate_uses_reference_and_region(viewer, open_widget, wait_until_idle, run_copied_code, cells):
    clean = samples.cells(clean=True).data[120:248, 100:260]
    source = viewer.add_image(cells)
    widget = open_widget("Estimate noise")
    widget.reference.value, widget.region.value = viewer.add_image(clean), viewer.add_shapes(name="box")
    widget.image.value, widget.method.value = source, "cumulant"
    click_button(widget.run_button)
    assert "Draw a rectangle" in wait_until_idle(widget)
    viewer.layers["box"].add_rectangles([[-9, 29.6], [200, 300]])
    click_button(widget.run_button)
    wait_until_idle(widget)
    expected = ll.estimate_noise(cells[:, 30:], clean[:, 30:], method="cumulant").model
    assert source.metadata.pop("noise_models") == [expected]
    run_copied_code(widget)
    assert source.metadata["noise_models"] == [expected]


def test_calibration_uses_dark_and_flat_layers(viewer, open_widget, wait_until_idle, run_copied_code, cells):
    darks, *flats = (
        ll.simulate(np.full((6, 48, 48), level), samples.CAMERA, seed=level) for level in (0, 50, 400)
    )
    source = viewer.add_image(cells[:48, :48])
    widget = open_widget("Estimate noise")
    widget.source.value = "Dark and flat frames"
    widget.darks.value = viewer.add_image(darks)
    widget.flats.value = [viewer.add_image(flat) for flat in flats]
    viewer.layers[-1].name, widget.image.value = "renamed", source
    click_button(widget.run_button)
    assert wait_until_idle(widget).startswith("Stored")
    assert source.metadata.pop("noise_models") == [ll.calibrate(darks, flats)]
    run_copied_code(widget)
    assert source.metadata["noise_models"] == [ll.calibrate(darks, flats)]


def test_simulate_preview_and_result_match_api(viewer, open_widget, wait_until_idle, run_copied_code, cells):
    viewer.add_image(cells)
    widget = open_widget("Simulate noise")
    widget.psf.source.value, widget.psf.parameters["sigma"].value, widget.seed.value = "Gaussian", "1.5", "7"
    expected = ll.simulate(cells, ll.NoiseModel.from_datasheet(0.5, 1.5, 100), ll.psf.gaussian(1.5), 20, 7)
    widget.preview_checkbox.value = True
    wait_until_idle(widget)
    row, column = viewer.layers[1].translate.astype(int)
    rows, columns = viewer.layers[1].data.shape
    assert_array_equal(viewer.layers[1].data, expected[row : row + rows, column : column + columns])
    click_button(widget.run_button)
    wait_until_idle(widget)
    run_copied_code(widget)
    assert len(viewer.layers) == 3
    for layer in viewer.layers[1:]:
        assert_array_equal(layer.data, expected)


@pytest.mark.parametrize("suffix", [".tif", ".fits"])
def test_save_writes_result_and_opens_it_aligned_with_source(
    viewer, open_widget, wait_until_idle, cells, tmp_path, suffix
):
    source = viewer.add_image(cells, translate=(30, 40), scale=(0.1, 0.1), units=("um", "um"))
    widget = open_widget("Denoise")
    widget.save_result(tmp_path / f"clean{suffix}")
    assert wait_until_idle(widget).startswith("Saved")
    saved = ll.read(tmp_path / f"clean{suffix}")
    assert saved.metadata["lowlight"]["operation"] == "denoise"
    assert_array_equal(saved.data, ll.denoise(cells))
    assert_array_equal(viewer.layers[1].data, ll.denoise(cells))
    assert_allclose(viewer.layers[1].data_to_world((3, 4)), source.data_to_world((3, 4)))


@pytest.mark.parametrize("reader", ["napari", "napari-lowlight"])
def test_save_rejects_input_path(viewer, open_widget, wait_until_idle, cells, tmp_path, reader):
    ll.write(tmp_path / "raw.tif", cells)
    viewer.open(tmp_path / "raw.tif", plugin=reader)
    widget = open_widget("Denoise")
    widget.save_result(tmp_path / "raw.tif")
    assert "overwrite the input" in wait_until_idle(widget)
    assert_array_equal(ll.read(tmp_path / "raw.tif").data, cells)


def test_convergence_and_fwhm_map_are_plotted_where_they_exist(
    viewer, open_widget, wait_until_idle, run_widget, cells, tmp_path
):
    field = ll.psf.PSFField([[ll.psf.gaussian(sigma, shape=9) for sigma in (1, 1.5)]], [[0], [0, 47]])
    ll.write(tmp_path / "field.ome.tif", field.to_stack())
    viewer.add_image(cells[:48, :48])
    widget = open_widget("Deconvolve")
    widget.psf.source.value, widget.psf.file.value = "From a file", tmp_path / "field.ome.tif"
    widget.method.value = "richardson_lucy"
    run_widget(widget)
    assert all(is_plot_drawn(widget, title, wait_until_idle) for title in ("FWHM", "Convergence"))


@pytest.mark.parametrize("name", WIDGET_NAMES)
def test_narrow_dock_clips_no_text_and_every_field_has_tooltip(viewer, open_widget, qapp, name):
    viewer.add_image(np.ones((3, 8, 8)), name="a very long name of a layer " * 8)
    widget = open_widget(name)
    widget.expert_section.expand(animate=False)
    if hasattr(widget, "psf"):
        widget.psf.source.value, widget.noise.source.value = "Spinning disk", "Camera values"
    widget.set_status(f"Saved {'/directory' * 40}.")
    dock_widget = widget.native.parent()
    dock_widget.parent().resizeDocks([dock_widget], [400], Qt.Orientation.Horizontal)
    for _ in range(5):
        qapp.processEvents()
    assert dock_widget.width() <= 400 and dock_widget.window().height() <= 768
    assert widget.scroll_area.widget().width() <= widget.scroll_area.viewport().width()
    for child in widget.native.findChildren(QLabel) + widget.native.findChildren(QPushButton):
        if child.isVisible() and child.text() and not getattr(child, "wordWrap", bool)():
            assert child.fontMetrics().horizontalAdvance(child.text()) <= child.width(), child.text()
    assert all(field.tooltip for field in (*widget.form.fields, *widget.expert_form.fields))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 2,5 ", 2.5),
        ("0,108", 0.108),
        ("1e-18", 1e-18),
        ("−3", -3),
        ("1,000", None),
        ("nan", None),
        ("", None),
    ],
)
def test_number_field_parses_or_rejects_text(session_viewer, text, expected):
    field = NumberField()
    field.value, field.label = text, "Gain"
    if expected is None:
        with pytest.raises(ValueError, match="Gain must be a number"):
            field.parse_float()
    else:
        assert field.parse_float() == expected
