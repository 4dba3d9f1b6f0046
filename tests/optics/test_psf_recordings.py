import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import lowlight as ll
from lowlight.optics.point_sources import measure_fwhm

PLANE, VOLUME = ll.Stack(np.zeros((32, 32)), "YX"), ll.Stack(np.zeros((8, 32, 32)), "ZYX")


def make_gaussian(shape, centre, sigmas):
    squares = sum(
        ((indices - position) / sigma) ** 2
        for indices, position, sigma in zip(np.indices(shape), centre, sigmas, strict=True)
    )
    return np.exp(-squares / 2)


def compute_moments(psf):
    """Return the centroid, relative to index size // 2, and the sigma along each axis."""
    offsets = [indices - size // 2 for indices, size in zip(np.indices(psf.shape), psf.shape, strict=True)]
    means = np.array([(psf * offset).sum() for offset in offsets])
    return means, np.sqrt([(psf * offset**2).sum() for offset in offsets] - means**2)


def make_star_field(seed=0):
    rng = np.random.default_rng(seed)
    sky = 100 + np.linspace(0, 40, 200) + np.zeros((200, 1))
    for y, x in np.ndindex(4, 4):
        sky += rng.uniform(2000, 9000) * make_gaussian(
            sky.shape, 25 + 50 * np.array([y, x]) + rng.uniform(-3, 3, 2), (1.5, 1.5)
        )
    sky += 30000 * make_gaussian(sky.shape, (100, 100), (4, 3))  # a galaxy
    image = rng.poisson(sky).astype(float)
    image[50, 50], image[150, 48:52], image[10:14, 90:95] = 50000, 40000, np.nan
    return image


@pytest.mark.parametrize(
    "kernel", [np.ones((5, 5)), np.ones((4, 6)), np.tri(7), np.eye(11)[::-1], np.ones((1, 9))]
)
@pytest.mark.parametrize("is_stack", [False, True])
def test_exact_kernel_is_only_normalised(kernel, is_stack):
    psf = ll.Stack(1e-18 * kernel, "YX") if is_stack else 1e-18 * kernel
    prepared, notes = ll.psf.prepare(psf, PLANE)
    assert_allclose(prepared, kernel / kernel.sum(), rtol=1e-6)
    assert not notes


@pytest.mark.parametrize(
    "kernel",
    [ll.psf.gaussian(3, 9), ll.psf.moffat(3), ll.psf.widefield(1.2, 0.5, 0.1, 0.3, 1.33, shape=(25, 61, 61))],
)
def test_computed_psf_in_stack_preserves_wings(kernel):
    prepared, _ = ll.psf.prepare(ll.Stack(kernel, "ZYX"[-kernel.ndim :]), VOLUME)
    assert_allclose(prepared, kernel, rtol=1e-5)


@pytest.mark.parametrize(
    ("psf", "reason"),
    [
        (np.zeros((5, 5)), "empty"),
        (np.zeros((0, 5)), "empty"),
        (np.full((5, 5), np.inf), "infinite"),
        (np.ones((3, 3, 3)), "3 dimensions"),
        (np.ones(5), "plane"),
        (np.ones((2, 2, 3, 3)), "plane"),
        (np.ones((3, 3), complex), "real"),
        (ll.Stack(np.arange(18.0).reshape(2, 3, 3), "CYX"), "2 channels"),
        (None, "missing"),
    ],
)
def test_invalid_psf_raises_value_error_with_reason(psf, reason):
    with pytest.raises(ValueError, match=f"psf.*{reason}"):
        ll.psf.prepare(psf, PLANE)


def test_recorded_bead_is_cleaned_and_centred():
    sigmas = (2.5, 1.6, 1.6)
    bead = np.random.default_rng(1).poisson(
        100 + 3000 * make_gaussian((31, 48, 48), (13.4, 29.7, 22), sigmas)
    )
    bead[2, 5, 5] = 60000
    kernel, notes = ll.psf.prepare(ll.Stack(bead, "IYX"), VOLUME)
    centre, measured_sigmas = compute_moments(kernel)
    assert_allclose(centre, 0, atol=0.1)
    assert_allclose(measured_sigmas, sigmas, rtol=0.06)
    assert "background" in notes[0]
    assert "centred" in notes[1]
    assert "background" in ll.psf.prepare(bead, VOLUME)[1][0]


def test_telescope_psf_preserves_offset_and_wings():
    truth = np.roll(ll.psf.moffat(3, 2, 61), 2, axis=1)
    noisy = truth + 2e-4 + np.random.default_rng(2).normal(0, 1e-5, truth.shape)
    kernel, _ = ll.psf.prepare(ll.Stack(noisy, "YX", (0.1, 0.1), ("arcsec",) * 2), PLANE)
    assert np.unravel_index(kernel.argmax(), kernel.shape)[1] - kernel.shape[1] // 2 == 2
    assert kernel.max() == pytest.approx(truth.max(), rel=0.04)


@pytest.mark.parametrize("is_stack", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"), [((32, 32), None), ((15, 15), None), ((11, 16, 15), None), ((11, 15, 15), (1, 2))]
)
def test_psf_in_fft_order_is_centred(shape, axes, is_stack):
    psf = ll.psf.gaussian([1.5] * len(shape), shape)
    shifted = np.fft.ifftshift(psf, axes)
    kernel, notes = ll.psf.prepare(ll.Stack(shifted, "ZYX"[-psf.ndim :]) if is_stack else shifted, VOLUME)
    assert_allclose(kernel, psf, atol=1e-7)
    assert "FFT order" in notes[0]


def test_one_sided_kernel_is_not_treated_as_fft_order():
    kernel = 0.5 ** np.indices((7, 7)).sum(axis=0)
    assert_allclose(ll.psf.prepare(kernel, PLANE)[0], kernel / kernel.sum(), rtol=1e-6)


@pytest.mark.parametrize("size", [80, 81])
def test_oversampled_psf_is_binned_about_its_centre(size):
    psf = ll.psf.gaussian(6, size)
    sky = ll.Stack(np.zeros((32, 32)), "YX", (1.2, 1.2), ("arcsec",) * 2)
    kernel, notes = ll.psf.prepare(ll.Stack(psf, "YX", (0.3, 0.3), ("arcsec",) * 2), sky)
    centre, sigmas = compute_moments(kernel)
    assert_allclose(centre, 0, atol=1e-3)
    assert_allclose(sigmas, np.sqrt(1.5**2 + 15 / 16 / 12), rtol=2e-3)
    assert "resampled" in notes[0]
    assert_allclose(ll.psf.prepare(psf, PLANE, 4)[0], kernel, atol=1e-7)
    assert ll.psf.prepare(ll.Stack(psf, "YX"), sky)[0].shape == psf.shape


def test_from_stars_ignores_galaxies_cosmic_rays_and_missing_pixels():
    psf = ll.psf.from_stars(make_star_field(), shape=15)
    assert_allclose(psf, ll.psf.gaussian(1.5, 15), atol=0.02 * psf.max())
    assert_allclose(ll.psf.from_stars(da.from_array(make_star_field(), 64), shape=15), psf)


def test_from_beads_excludes_clustered_beads():
    shape, sigmas = (33, 96, 96), (2.2, 1.4, 1.7)
    centres = [(15.3, 20.5, 22.1), (17.8, 24.2, 70.6), (16.1, 72.7, 25.4), (16, 70, 68), (16, 70, 75)]
    beads = np.random.default_rng(3).poisson(
        50 + sum(2000 * make_gaussian(shape, centre, sigmas) for centre in centres)
    )
    psf = ll.psf.from_beads(ll.Stack(beads, "IYX", (0.2, 0.1, 0.1), ("um",) * 3))
    assert (psf.axes, psf.scale) == ("ZYX", (0.2, 0.1, 0.1))
    assert "3 beads" in psf.metadata["notes"][0]
    centre, measured_sigmas = compute_moments(psf.data)
    assert_allclose(centre, 0, atol=0.1)
    assert_allclose(measured_sigmas, sigmas, rtol=0.06)


def test_from_stars_raises_without_sources():
    with pytest.raises(ValueError, match="no bright, isolated"):
        ll.psf.from_stars(np.random.default_rng(4).poisson(100, (128, 128)))


def test_psf_wider_than_stars_is_reported():
    stars = make_star_field()
    assert not ll.psf.prepare(ll.psf.gaussian(1.5), stars)[1]
    assert "7.1 pixels wide" in ll.psf.prepare(ll.psf.gaussian(3), stars)[1][0]


@pytest.mark.parametrize("image", [np.zeros((8, 32, 32)), ll.Stack(np.zeros((8, 32, 32)), "QYX")])
def test_prepare_infers_z_only_for_volume_psf(image):
    assert ll.psf.prepare(np.ones((3, 3, 3)), image)[0].shape == (3, 3, 3)
    assert not ll.psf.prepare(np.ones((3, 3)), image)[1]


def test_prepare_rejects_volume_psf_for_time_series():
    with pytest.raises(ValueError, match="axes TYX have no Z"):
        ll.psf.prepare(np.ones((3, 3, 3)), ll.Stack(np.zeros((8, 32, 32)), "TYX"))


def make_moffat_field(rng, fwhm, count, size=200, log_fluxes=(4.3, 5.3)):
    """Return noiseless stars with β = 3 at random subpixel positions."""
    y, x = np.indices((size, size))
    squared_alpha, sky = fwhm**2 / 4 / (2 ** (1 / 3) - 1), np.zeros((size, size))
    for centre_y, centre_x in rng.uniform(15, size - 15, (count, 2)):
        profile = (1 + ((y - centre_y) ** 2 + (x - centre_x) ** 2) / squared_alpha) ** -3
        sky += 10 ** rng.uniform(*log_fluxes) * 2 / (np.pi * squared_alpha) * profile
    return sky


def test_from_stars_ignores_compact_cosmic_rays_that_outnumber_stars():
    rng = np.random.default_rng(5)
    sky = 200 + make_moffat_field(rng, 6, 3)
    for centre in rng.uniform(5, 195, (40, 2)):  # charge diffusion makes each a narrow Gaussian
        sky += rng.uniform(500, 4000) * make_gaussian(sky.shape, centre, (0.55, 0.55))
    assert ll.psf.from_stars(rng.poisson(sky), shape=41).max() == pytest.approx(
        ll.psf.moffat(6, 3, 41).max(), rel=0.05
    )


def test_from_stars_accepts_undersampled_stars():
    rng = np.random.default_rng(6)
    psf = ll.psf.from_stars(rng.poisson(200 + make_moffat_field(rng, 1.5, 20)), shape=11)
    assert psf.max() == pytest.approx(ll.psf.moffat(1.5, 3, 11).max(), rel=0.25)


def test_from_stars_rejects_spectrum_with_cosmic_ray_track():
    rng = np.random.default_rng(7)
    spectrum = 50 + np.tile(300 * (np.arange(160) % 20 < 4), (120, 1)).astype(float)
    for step in range(30):
        spectrum += rng.uniform(2000, 9000) * make_gaussian(
            spectrum.shape, (40 + step, 70 + 0.6 * step), (0.6, 0.6)
        )
    with pytest.raises(ValueError, match="no bright, isolated"):
        ll.psf.from_stars(rng.poisson(spectrum))


def test_from_stars_keeps_wings_on_nebula():
    rng = np.random.default_rng(8)
    structure = ndimage.gaussian_filter(rng.normal(size=(200, 200)), 8)
    sky = (
        200 + 150 * np.exp(0.5 * structure / structure.std()) + make_moffat_field(rng, 3.5, 20, 200, (4, 5.8))
    )
    psf, expected = ll.psf.from_stars(rng.poisson(sky), shape=35), ll.psf.moffat(3.5, 3, 35)
    assert_allclose(psf[17, 17:30], expected[17, 17:30], rtol=0.3)


def test_from_stars_keeps_features_that_moffat_profile_lacks():
    rng, points = np.random.default_rng(9), np.zeros((200, 200))
    points[25::50, 25::50] = 1e6
    expected = ll.psf.airy(4, 0.3, 31) + sum(
        0.05 * np.roll(ll.psf.gaussian(1.5, 31), shift, axis=1) for shift in (-3, 3)
    )
    psf = ll.psf.from_stars(rng.poisson(100 + ndimage.convolve(points, expected)), shape=31)
    assert_allclose(psf, expected / expected.sum(), atol=0.03 * expected.max())


def test_from_stars_detects_faint_wide_stars():
    sky = 1000 + sum(
        90 * make_gaussian((200, 200), 25.3 + 50 * np.array(index), (4, 4)) for index in np.ndindex(4, 4)
    )
    psf = ll.psf.from_stars(np.random.default_rng(10).poisson(sky))
    assert_allclose(measure_fwhm(psf, np.array(psf.shape) // 2), 4 * 2.355, rtol=0.1)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_from_beads_removes_bead_diameter(is_calibrated):
    sigmas, steps, diameter = np.array([2.0, 1.5, 1.5]), np.array([0.1, 0.05, 0.05]), 0.2
    # A sphere adds a variance of diameter² / 20 along each axis.
    bead = make_gaussian((27, 48, 48), (13, 24, 24), np.sqrt(sigmas**2 + (diameter / steps) ** 2 / 20))
    image = np.random.default_rng(11).poisson(50 + 50_000 * bead)
    if is_calibrated:
        psf = ll.psf.from_beads(ll.Stack(image, "ZYX", steps, ("um",) * 3), bead_diameter=diameter).data
    else:
        psf = ll.psf.from_beads(image, bead_diameter=diameter / steps)
    assert_allclose(compute_moments(psf)[1], sigmas, rtol=0.03)


@pytest.mark.parametrize("diameter", [-1, 200, (1, 2, 3)])
def test_invalid_bead_diameter_raises_value_error(diameter):
    with pytest.raises(ValueError, match="bead_diameter"):
        ll.psf.from_beads(make_star_field(), bead_diameter=diameter)
