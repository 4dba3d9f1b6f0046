import io

import numpy as np
import pytest
from helpers import make_blobs
from matplotlib.figure import Figure
from matplotlib.text import Text
from numpy.testing import assert_allclose

import lowlight as ll
from lowlight import figures, samples
from lowlight.api.deconvolve import plan_deconvolve
from lowlight.api.denoise import plan_denoise
from lowlight.api.quality import QualityReport
from lowlight.noise.results import ChannelFit, NoiseFit


def render_figure(figure):
    figure.savefig(io.BytesIO(), format="raw")
    return figure


def get_images(figure):
    return [image for ax in figure.axes for image in ax.images]


def get_axes(figure, title_prefix):
    (ax,) = (ax for ax in figure.axes if ax.get_title().startswith(title_prefix))
    return ax


def test_report_of_large_movie_reads_one_frame():
    movie = ll.Stack(samples.movie().data, "QYX")
    plan, requested_windows = plan_denoise(movie, samples.CAMERA, correct_defects=False), []
    truth = samples.movie(clean=True).data
    figure = figures.create_restoration_report(
        plan,
        "",
        lambda window: requested_windows.append(window) or truth[window],
        QualityReport((None,), None),
    )
    assert requested_windows == [(slice(381_500, 381_501), slice(0, 256), slice(0, 256))]
    assert "Q 381500" in figure.axes[0].get_title()
    assert "std 1.0" in figure.axes[2].get_title()


@pytest.mark.parametrize(
    ("metadata", "origin"),
    [({}, "upper"), ({"fits_header": ""}, "lower"), ({"fits_header": "ROWORDER= 'TOP-DOWN'"}, "upper")],
)
def test_report_origin_is_lower_for_fits(metadata, origin):
    image = ll.Stack(np.random.default_rng(0).poisson(make_blobs((48, 64))), "YX", metadata=metadata)
    assert [image.origin for image in get_images(figures.create_restoration_report(plan_denoise(image)))] == [
        origin
    ] * 4


def test_report_accepts_constant_channels_and_mathtext_characters():
    data = np.random.default_rng(0).poisson(make_blobs((3, 48, 48))).astype(float)
    data[1], data[2] = 7, np.nan
    stack = ll.Stack(data.transpose(2, 1, 0), "XYC", metadata={"channel_names": [r"$\nope$", "_b", "\0"]})
    assert (
        len(get_images(render_figure(figures.create_restoration_report(plan_denoise(stack), r"$\frac$"))))
        == 12
    )


@pytest.mark.parametrize("psf_shape", [(5, 5), (3, 5, 5)])
def test_volume_report_has_xz_section_through_the_brightest_spot(psf_shape):
    photons = np.full((10, 32, 40), 5.0)
    photons[3:6, 7:12, 20:25] = 300
    image = ll.Stack(np.random.default_rng(0).poisson(photons), "ZYX", (0.3, 0.1, 0.1), ("µm",) * 3)
    plan = plan_deconvolve(
        image, np.ones(psf_shape), ll.NoiseModel(1), refine_psf=False, correct_defects=False
    )
    ax = get_axes(render_figure(figures.create_restoration_report(plan)), "XZ, before")
    assert ax.get_title() == "XZ, before, Y 9"
    assert ax.get_aspect() == pytest.approx(3)
    assert np.array_equal(ax.images[0].get_array() > 0.1, photons[:, 9] > 5)


def test_report_shows_defects_error_and_quality_figures():
    image = np.random.default_rng(0).poisson(make_blobs((96, 96)))
    image[20, 70] = 3000
    plan = plan_denoise(image)
    figure = render_figure(figures.create_restoration_report(plan))
    assert np.argwhere(get_axes(figure, "corrected defects").images[0].get_array().any(axis=2)).tolist() == [
        [20, 70]
    ]
    error_map = get_axes(figure, "expected error").images[0].get_array()
    assert np.corrcoef(error_map.ravel(), plan.compute_with_std()[1].ravel())[0, 1] > 0.95
    assert any("Signal-to-noise ratio" in text.get_text() for text in figure.findobj(Text))


def test_report_shows_fwhm_map_of_varying_psf():
    kernels = [[ll.psf.gaussian(sigma, shape=(15, 15)) for sigma in (1.5, 2)]]
    field = ll.psf.PSFField(kernels, [[24], [0, 47]])
    plan = plan_deconvolve(np.random.default_rng(0).poisson(make_blobs((48, 48))), field, ll.NoiseModel(1))
    ax = get_axes(render_figure(figures.create_restoration_report(plan)), "FWHM of the PSF")
    assert_allclose(ax.images[0].get_array(), [[2.355 * 1.5, 2.355 * 2]], rtol=0.04)


def test_comparison_figure_is_scale_invariant():
    plane = make_blobs((32, 32))
    original_images, scaled_images = (
        get_images(figures.create_comparison_figure(plane, plane)),
        get_images(figures.create_comparison_figure(*[plane * 1e-30] * 2)),
    )
    assert_allclose(original_images[0].get_array(), scaled_images[0].get_array(), atol=1e-9)


def test_display_range_excludes_hot_pixel_but_includes_single_count():
    plane, empty = make_blobs((64, 64)), np.zeros((64, 64))
    plane[0, 0], empty[0, 0] = 1e6, 3
    assert figures.compute_display_range(plane)[1] <= 40
    assert figures.compute_display_range(empty) == (0, 3)


def test_mean_variance_line_matches_model():
    fit = ChannelFit(ll.NoiseModel(2, 100, 3), "blind", np.array([110.0, 150]), np.array([30.0, 108]))
    ax = Figure().subplots()
    figures.plot_mean_variance(ax, NoiseFit((fit, ChannelFit(None, "blind"))), ["_GFP", "blank"])
    assert_allclose(ax.lines[1].get_xydata(), [[110, 29], [150, 109]])
    assert [text.get_text() for text in ax.get_legend().texts] == ["_GFP: 2 ADU/e⁻ = 0.5 e⁻/ADU"]


def test_mean_variance_plot_uses_log_axis_for_large_outlier():
    fit = ChannelFit(ll.NoiseModel(1), "blind", np.array([1.0, 10, 20]), np.array([1.0, 10, 5e4]))
    ax = Figure().subplots()
    figures.plot_mean_variance(ax, fit)
    assert ax.get_yscale() == "log" and 0 < ax.get_ylim()[0] < 1


def test_volume_psf_has_two_sections_with_physical_aspect_ratio():
    figure = Figure()
    figures.draw_psf(figure, samples.volume_psf())
    assert [image.get_array().shape for image in get_images(figure)] == [(25, 25), (15, 25)]
    assert [ax.get_aspect() for ax in figure.axes] == [1, 2.5]


def test_convergence_plot_has_one_line_per_run():
    ax = Figure().subplots()
    figures.plot_convergence(ax, [1, 2, 3, 1, 2], [0.1, 0.01, 0, 0.2, 0.02])
    assert [line.get_ydata().tolist() for line in ax.lines] == [[0.1, 0.01], [0.2, 0.02]]
