"""Colour mosaics are recognised, and each colour is restored on its own lattice."""

import json

import dask.array as da
import numpy as np
import pytest
from astropy.io import fits
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight.api.deconvolve import plan_deconvolve
from lowlight.api.denoise import plan_denoise
from lowlight.api.inputs import InputImage
from lowlight.api.mosaic import find_colour_filter
from lowlight.core.provenance import encode_json
from lowlight.noise.model import PixelMaps
from lowlight.tiling.mosaic import Mosaic

CAMERA, SHAPE = ll.NoiseModel(2, 100, 2), (96, 96)
SCENE = make_blobs(SHAPE, 200)
Y, X = np.indices(SHAPE)
RNG = np.random.default_rng(0)


def make_mosaic(unit=((0.6, 1), (1, 0.3))):
    return ll.simulate(SCENE * np.tile(unit, (48, 48)), CAMERA)


def find_filter(image):
    return find_colour_filter(InputImage.from_input(image))


@pytest.mark.parametrize("unit", [((0.6, 1), (1, 0.3)), ((1, 0.8), (0.8, 0.8)), ((1, 1.3), (0.5, 1))])
def test_bayer_pattern_is_recognised_from_the_pixels(unit):
    assert find_filter(make_mosaic(unit))
    assert find_filter(np.pad(make_mosaic(unit), ((0, 700), (700, 0))))


MONOCHROME_SCENES = {
    "blobs": SCENE,
    "sparse": SCENE / 2000,
    "diagonal gradient": 30.0 * (X + Y),
    "alternate rows": SCENE * (1 + 0.3 * (Y % 2)),
    "alternate columns": SCENE + 20 * (X % 2),
    "alternate rows and columns": SCENE + 20 * (X % 2) + 20 * (Y % 2),
    "stripes": SCENE + RNG.uniform(0, 60, 96) + RNG.uniform(0, 60, (96, 1)),
    "scan offset": np.where(Y % 2, np.roll(SCENE, 3, 1), SCENE),
    "grid of points": 5 + 3000.0 * ((X % 8 == 0) & (Y % 8 == 0)),
    "enlarged": np.kron(SCENE[:48, :48], np.ones((2, 2))),
}


@pytest.mark.parametrize("name", MONOCHROME_SCENES)
def test_monochrome_image_is_not_a_mosaic(name):
    assert not any(find_filter(ll.simulate(MONOCHROME_SCENES[name], CAMERA, seed=seed)) for seed in range(5))


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ({"BAYERPAT": "RGGB"}, "RGGB"),
        ({"BAYERPAT": "RGGB", "XBAYROFF": 1, "YBAYROFF": 0}, "GRBG"),
        ({"COLORTYP": "gbrg"}, "GBRG"),
        ({"COLORTYP": 2}, True),
        ({"COLORTYP": 0, "XBAYROFF": 0, "BAYERPAT": "INVALID"}, False),
    ],
)
def test_header_states_the_pattern(cards, expected):
    image, header = ll.simulate(SCENE, CAMERA), fits.Header(cards)
    for source in (
        fits.PrimaryHDU(image, header),
        ll.Stack(image, "YX", metadata={"fits_header": header.tostring()}),
    ):
        plan = plan_denoise(source, CAMERA)
        assert plan.settings["mosaic"] == expected
        assert any("mosaic" in note for note in plan.notes) == bool(expected)


def test_each_lattice_is_denoised_as_an_image_of_its_own():
    image = make_mosaic()
    result = ll.denoise(image, CAMERA)
    for y, x in np.ndindex(2, 2):
        assert_allclose(result[y::2, x::2], ll.denoise(image[y::2, x::2], CAMERA), atol=0.01)


@pytest.mark.parametrize("pattern", ["RGGB", "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"])
def test_odd_shape_mask_and_maps_survive_lazy_tiles(pattern):
    image, mask = np.stack([make_mosaic()[:61, :47]] * 2), RNG.random((61, 47)) < 0.01
    offsets = RNG.integers(90, 110, mask.shape)
    model = ll.NoiseModel(0, 100, 20, maps=PixelMaps(0 * offsets, offsets, 20 + 0 * offsets, mask & False))
    options = {"method": lambda tile: tile, "mask": mask, "mosaic": pattern, "chunks": 25}
    result = ll.denoise(da.from_array(image), model, correct_defects=False, **options)
    assert_allclose(
        result[:, 3:, 1:].compute(), np.where(mask, np.nan, image - offsets + 100)[:, 3:, 1:], atol=0.01
    )


@pytest.mark.parametrize("size", [8, 9, 10, 11])
def test_sampled_psf_keeps_its_centre(size):
    profile = np.exp(-0.5 * (np.arange(size) - size // 2) ** 2 / 4)
    kernel = Mosaic(SHAPE, "YX").sample_psf(np.outer(profile, profile)[None])[0]
    centre = len(kernel) // 2
    assert kernel[centre, centre + 1] / kernel[centre, centre] == pytest.approx(np.exp(-0.5))
    assert kernel[centre - 1, centre] == pytest.approx(kernel[centre + 1, centre])


def test_deconvolution_keeps_colours_fits_the_data_and_replays():
    psf, unit = ll.psf.gaussian(2), np.tile([[1, 0.6], [0.6, 0.25]], (48, 48))
    photons = np.full(SHAPE, 40.0)
    photons[16::32, 16::32] += 20000
    blurred = np.fft.irfft2(
        np.fft.rfft2(photons)
        * np.exp(-8 * np.pi**2 * (np.fft.fftfreq(96)[:, None] ** 2 + np.fft.rfftfreq(96) ** 2))
    )
    image = ll.simulate(blurred * unit, CAMERA)
    plan = plan_deconvolve(image, psf, CAMERA, method="richardson_lucy", iterations=30)
    result = plan.compute()
    assert (result[::2, ::2] - 100).sum() / (result[1::2, 1::2] - 100).sum() == pytest.approx(4, rel=0.03)
    assert result.max() > 2.5 * image.max()
    assert plan.compute_residual(np.s_[3:90, 5:96], result[3:90, 5:]).std() == pytest.approx(1, abs=0.15)
    assert_array_equal(ll.deconvolve(image, psf, **json.loads(encode_json(plan.settings))), result)


def test_noise_estimate_is_not_misled_by_the_colours():
    photons = make_blobs((192, 192), 200) * np.tile([[0.6, 1], [1, 0.3]], (96, 96))
    assert ll.estimate_noise(ll.simulate(photons, CAMERA)).model.gain == pytest.approx(2, rel=0.15)
