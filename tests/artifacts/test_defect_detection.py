"""Each kind of defect is corrected, and signal that resembles it is kept."""

import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_array_equal
from scipy import ndimage, special

import lowlight as ll
from lowlight.api.defects import plan_defect_correction
from lowlight.api.inputs import InputImage

SCENE = make_blobs((160, 160), 60)


def add_noise(photons, seed=0):
    rng = np.random.default_rng(seed)
    return (100 + 2 * rng.poisson(photons) + rng.normal(0, 3, np.shape(photons))).astype(np.float32)


def correct_image(image, kinds="auto", psf=None, models=None):
    psfs = None if psf is None else [psf[None]]
    correction = plan_defect_correction(InputImage.from_input(image), kinds, models, psfs=psfs)
    return correction.source[(slice(None),) * image.ndim]


def render_stars(fwhm, fluxes, seed=0, size=160):
    """Return pixel-integrated Gaussians at random subpixel positions on a grid with a pitch of 20 pixels."""
    rng, image = np.random.default_rng(seed), np.zeros((size, size))
    edges = np.arange(size + 1) - 0.5
    for index, flux in enumerate(fluxes):
        centre = 10 + 20 * np.array(divmod(index, size // 20)) + rng.uniform(-0.5, 0.5, 2)
        image += flux * np.outer(*(np.diff(special.ndtr((edges - n) * 2.355 / fwhm)) for n in centre))
    return image


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


@pytest.mark.parametrize("fraction", [0.0002, 0.01])
def test_hot_pixels_are_replaced_and_other_pixels_are_unchanged(fraction):
    clean, rng = add_noise(SCENE), np.random.default_rng(1)
    is_hot = rng.random(SCENE.shape) < fraction
    is_hot[0, 0] = is_hot[-1, 70] = True
    image = clean + is_hot * rng.uniform(300, 3000, SCENE.shape).astype(np.float32)
    corrected = correct_image(image)
    assert np.abs(corrected - clean).max() < 60
    assert np.count_nonzero(corrected[~is_hot] != clean[~is_hot]) <= is_hot.sum() / 10


def test_frequent_hot_pixels_lower_the_threshold():
    image = add_noise(np.full((160, 160), 200.0))  # sigma 28.4
    image[80, 85] = 500 + 6.2 * 28.4
    assert not ll.detect_defects(image).counts
    image[10:150:10, 20] = 3000
    assert ll.detect_defects(image).get_mask("hot_pixels")[80, 85]


def test_dead_pixels_are_replaced():
    image = add_noise(SCENE + 200)
    image[[20, 90, 90], [30, 40, 41]] = 0
    assert np.argwhere(ll.detect_defects(image).map).tolist() == [[20, 30], [90, 40], [90, 41]]


@pytest.mark.parametrize("length", [4, 40])
def test_cosmic_ray_tracks_are_removed_with_their_flanks(length):
    clean, rng = add_noise(np.full((160, 160), 50.0)), np.random.default_rng(2)
    image = clean.copy()
    for row in range(50, 50 + length):  # the charge is shared between two columns
        column, fraction = divmod(60 + 0.3 * row, 1)
        image[row, int(column) : int(column) + 2] += rng.uniform(3000, 6000) * np.array(
            [1 - fraction, fraction]
        )
    assert np.abs(correct_image(image) - clean).max() < 100
    assert set(ll.detect_defects(image).counts) == {"cosmic_rays"}


def test_psf_sets_the_limit_on_sharpness():
    image = add_noise(np.full((160, 160), 50.0))
    image[79:82, 79:82] += 5000 * np.outer([0.25, 1, 0.25], [0.25, 1, 0.25]).astype(np.float32)
    wide_psf = render_stars(5, [1])[:21, :21]
    assert not ll.detect_defects(image).counts
    assert correct_image(image, psf=wide_psf).max() < 400


def test_sources_that_are_sharper_than_a_wrong_psf_are_kept():
    image = add_noise(50 + render_stars(1.3, np.full(20, 2e4)))
    assert not ll.detect_defects(image, psf=render_stars(5, [1])[:21, :21]).counts


@pytest.mark.parametrize("fwhm", [0.9, 1.3, 3])
def test_undersampled_stars_are_kept_beside_hot_pixels(fwhm):
    image = add_noise(50 + render_stars(fwhm, np.geomspace(200, 1e5, 64)))
    assert not ll.detect_defects(image).counts
    image[20:141:20, 20:141:20] += 5000
    assert np.count_nonzero(ll.detect_defects(image).map) == 49


def test_spots_that_last_one_frame_are_kept():
    photons = np.full((10, 160, 160), 50.0)
    photons[4] += render_stars(1.5, np.geomspace(500, 1e5, 30))
    assert not ll.detect_defects(add_noise(photons), "TYX").counts


@pytest.mark.parametrize("rate", [0.01, 0.1, 1])
@pytest.mark.parametrize("is_multiplied", [False, True])
def test_single_photons_are_kept(rate, is_multiplied):
    rng = np.random.default_rng(3)
    counts = rng.poisson(rate, (256, 256))
    image = rng.gamma(counts, 200) + rng.normal(500, 8, counts.shape) if is_multiplied else counts
    assert not ll.detect_defects(image).counts


def test_rare_photons_are_kept_in_a_stack_or_with_a_known_gain():
    rng = np.random.default_rng(4)
    movie = rng.gamma(rng.poisson(0.001, (8, 160, 160)), 100) + rng.normal(500, 8, (8, 160, 160))
    assert not ll.detect_defects(movie).counts
    assert not ll.detect_defects(movie[0], noise=ll.NoiseModel(200, 500, 8)).counts


def test_hot_pixel_of_a_photon_counter_is_replaced():
    counts = np.random.default_rng(5).poisson(0.02, (128, 128))
    counts[60, 70] = 200
    assert correct_image(counts).max() <= 3


def test_thin_lines_of_a_photograph_are_kept():
    rng = np.random.default_rng(6)
    y, x = np.indices((160, 160))
    photons = 30.0 + 900 * (np.hypot(y - 50, x - 50) < 30)
    photons[120, 20:28] += 600
    photons[100:140, 130] += rng.uniform(400, 900, 40)
    photons[20, 140] += 500
    assert not ll.detect_defects(add_noise(photons)).counts


def make_straight_structure(name):
    photons, rng = np.full((160, 160), 20.0), np.random.default_rng(7)
    if name == "thin segment":
        photons[80, 20:100] += 300
    elif name == "bar":
        photons[80:83] += 60
    elif name == "blurred line":
        photons[80] += 3000
        photons = ndimage.gaussian_filter(photons, 0.6)
    elif name == "edges":
        photons[40:90] += 100
        photons[:, 120:] += 200
    elif name == "grating":
        photons += 15 * np.sin(np.arange(160) * 2 * np.pi / 5)
    else:  # a spectrum whose lines are the image of a slit 4 pixels wide
        lines = (rng.random(160) < 0.1) * rng.uniform(10, 200, 160)
        photons += ndimage.gaussian_filter(np.convolve(lines, np.ones(4), "same"), 0.5)
    return photons


@pytest.mark.parametrize("name", ["thin segment", "bar", "blurred line", "edges", "grating", "spectrum"])
def test_straight_structures_are_kept(name):
    assert not ll.detect_defects(add_noise(make_straight_structure(name))).counts


@pytest.mark.parametrize("value", [0, 900, 65535, 3e38, -1e30])
def test_bad_lines_are_replaced_whatever_their_value(value):
    clean = add_noise(SCENE)
    image = clean.copy()
    image[50] = image[:, 100:102] = value
    defects = ll.detect_defects(image)
    assert defects.counts == {"bad_lines": 3 * 160 - 2}
    assert compute_rms((correct_image(image) - clean)[defects.get_mask("bad_lines")]) < 15


def test_offset_line_and_extreme_border_line_are_replaced():
    image = add_noise(SCENE)
    image[70] += 80
    image[:, -1] += 1e5
    assert ll.detect_defects(image).counts == {"bad_lines": 2 * 160 - 1}


@pytest.mark.parametrize("shape", [(160, 1), (1, 160)])
def test_stripes_are_subtracted_beside_a_real_edge(shape):
    photons = SCENE / 3
    photons[100:] += 80
    clean, stripes = add_noise(photons), np.random.default_rng(8).normal(0, 5, shape)
    corrected = correct_image((clean + stripes).astype(np.float32))
    assert compute_rms(corrected - clean) < 0.45 * stripes.std()


def test_stripes_leave_saturated_and_missing_pixels_unchanged():
    image = add_noise(SCENE) + np.random.default_rng(9).normal(0, 5, (160, 1)).astype(np.float32)
    image[20:40, 20:40], image[100:110, 50:60] = 4095, np.nan
    corrected = correct_image(image)
    assert np.mean(corrected != image) > 0.9
    assert_array_equal(corrected[20:40, 20:40], 4095)
    assert_array_equal(np.isnan(corrected), np.isnan(image))


def test_static_and_varying_stripes_of_a_stack_are_subtracted():
    clean, rng = add_noise(np.broadcast_to(SCENE[:96, :96] / 6, (16, 96, 96))), np.random.default_rng(10)
    columns, rows = rng.normal(0, 2, 96), rng.normal(0, 5, (16, 96, 1))
    error = correct_image((clean + columns + rows).astype(np.float32)) - clean
    assert error.mean((0, 1)).std() < 0.5 * columns.std()
    assert error.mean(2).std() < 0.45 * rows.std()


def test_warm_and_flickering_pixels_are_found_by_their_persistence():
    movie = add_noise(np.full((32, 64, 64), 20.0))  # sigma 9.4
    movie[:, 10, 20] += 40
    movie[:, 40, 30] += 45 * (-1) ** np.arange(32)
    movie[7, 50, 50] += 2000
    defects = ll.detect_defects(movie, "TYX")
    assert np.argwhere(defects.get_mask("hot_pixels").all(0)).tolist() == [[10, 20], [40, 30]]
    assert np.argwhere(defects.get_mask("cosmic_rays")).tolist() == [[7, 50, 50]]


def test_blinking_undersampled_source_is_kept():
    is_lit = np.random.default_rng(11).random((32, 1, 1)) < 0.5
    assert not ll.detect_defects(add_noise(20 + is_lit * render_stars(1.3, [300, 3000], size=60))).counts


@pytest.mark.parametrize("decay", [0, 0.08])
def test_fixed_pattern_is_subtracted(decay):
    photons = SCENE[:96, :96] / 4 * np.exp(-decay * np.arange(32))[:, None, None]
    movie = add_noise(photons) + np.random.default_rng(12).normal(0, 3, (96, 96)).astype(np.float32)
    movie[5] = np.nan
    error = np.nanmean(correct_image(movie) - (100 + 2 * photons), axis=0)
    assert compute_rms(error) < 1.1


@pytest.mark.parametrize("blur", [0, 0.8])
def test_texture_of_the_scene_is_no_fixed_pattern(blur):
    texture = ndimage.gaussian_filter(np.random.default_rng(13).uniform(0, 30, (96, 96)), blur)
    brightness = np.ones(24) if blur else np.linspace(1, 0.3, 24)  # white texture is known by its bleaching
    assert not ll.detect_defects(add_noise(texture * brightness[:, None, None])).counts


@pytest.mark.parametrize("offset", [-3, 1.5])
def test_scan_offset_is_removed(offset):
    photons = 20 * SCENE
    displaced = photons.copy()
    displaced[1::2] = ndimage.shift(photons, (0, offset), mode="grid-wrap")[1::2]
    image = add_noise(displaced)
    assert ll.detect_defects(image).setting["channels"][0]["scan_offset"] == pytest.approx(offset, abs=0.1)
    noise_rms = compute_rms(add_noise(photons) - 100 - 2 * photons)
    assert compute_rms(correct_image(image) - 100 - 2 * photons) < 1.08 * noise_rms


def test_slanted_structure_is_no_scan_offset():
    y, x = np.indices((128, 128))
    assert not ll.detect_defects(add_noise(200 + 190 * np.sin((x + 2 * y) / 4))).counts


def test_saturated_star_is_no_cosmic_ray():
    psf = np.outer(*[np.exp(-0.5 * (np.arange(-8, 9) / 2) ** 2)] * 2)
    photons = np.full((96, 96), 50.0)
    photons[40:57, 40:57] += 1e7 * psf / psf.sum()
    assert not ll.detect_defects(np.minimum(add_noise(photons), 65535).astype(np.uint16), psf=psf).counts


@pytest.mark.parametrize("core_size", [1, 2])
@pytest.mark.parametrize("fwhm", [1.3, 2, 3.5])
@pytest.mark.parametrize("has_psf", [False, True])
def test_star_with_a_small_saturated_core_is_no_cosmic_ray(core_size, fwhm, has_psf):
    offsets = np.arange(-10, 12) - 0.5
    profile = np.diff(special.ndtr(offsets * 2.355 / fwhm))
    psf = np.outer(profile, profile) if has_psf else None
    for seed in range(12):
        image = add_noise(50 + render_stars(fwhm, [2e4 * fwhm**2], seed, size=64), seed)
        saturation = np.sort(image, axis=None)[-core_size - 1] + 1  # the lowest level that gives this core
        image = np.minimum(image, saturation)
        assert np.count_nonzero(image == saturation) == core_size
        assert not ll.detect_defects(image, psf=psf).counts
