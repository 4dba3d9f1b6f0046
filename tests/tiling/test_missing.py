"""Padding, missing pixels, saturation and precision are handled by the engine, for any method."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll

CAMERA, PSF = ll.NoiseModel(2, 100, 2), ll.psf.gaussian(1.5)
RICHARDSON_LUCY = {"method": {"name": "richardson_lucy", "iterations": 20, "floor": 10}}


@dataclass(frozen=True)
class TileRecorder(ll.Method):
    """Keeps its tiles, and returns 7 counts."""

    tiles: list = field(default_factory=list)

    def get_requirements(self, is_volume):
        return ll.TileRequirements((0, 8, 8), 8)

    def restore_tile(self, tile, context):
        self.tiles.append(tile)
        return np.full_like(tile.counts, 7)


def make_frame(shape=(64, 64)):
    return ll.simulate(make_blobs(shape, 300), CAMERA)


@pytest.mark.parametrize("value", [np.nan, 0, -1e30, 1e30, 1e9])
def test_padding_is_missing_for_the_method_and_unchanged_in_the_result(value):
    image, method = np.pad(make_frame(), ((0, 60), (20, 0)), constant_values=value), TileRecorder()
    result = ll.denoise(image, CAMERA, method=method, chunks=32)
    assert_array_equal(
        result, np.pad(np.full((64, 64), 114, "f4"), ((0, 60), (20, 0)), constant_values=value)
    )
    assert all(np.nanmin(tile.counts) > 0 and np.nanmax(tile.counts) < 500 for tile in method.tiles)


def test_zeros_between_single_photons_are_not_padding():
    image, method = np.random.default_rng(0).poisson(0.01, (64, 64)), TileRecorder()
    ll.denoise(image, ll.NoiseModel(0, 0, 0.1), method=method)
    assert not np.isnan(method.tiles[0].counts).any()


def test_dark_frame_of_a_photon_counter_is_not_padding():
    method = TileRecorder()
    ll.denoise(np.zeros((32, 32)), ll.NoiseModel(1), method=method)
    assert not method.tiles[0].counts.any()


def test_dtype_maximum_is_saturated_whatever_the_model():
    image, method = make_frame().astype(np.uint16), TileRecorder()
    image[10:13, 10:13] = 65535
    ll.denoise(image, CAMERA, method=method, correct_defects=False)
    (tile,) = method.tiles
    assert_array_equal(tile.counts[0] >= tile.saturation, image == 65535)


def test_masked_core_loses_no_flux():
    photons = np.full((48, 48), 10.0)
    photons[24, 24] += 1e5
    image, mask = ll.simulate(photons, CAMERA, psf=PSF), photons > 10
    result = ll.deconvolve(image, PSF, CAMERA, mask=mask, **RICHARDSON_LUCY)
    assert (result - 120).sum() / 2 == pytest.approx(1e5, rel=0.02)
    assert_array_equal(
        np.isnan(ll.deconvolve(image, PSF, CAMERA, mask=mask, fill_missing=False, **RICHARDSON_LUCY)), mask
    )


@pytest.mark.parametrize("chunks", [None, 32])
def test_only_wide_holes_and_borders_stay_missing_in_any_tiling(chunks):
    wide_mask, narrow_mask = np.zeros((2, 64, 64), bool)
    wide_mask[29:39, 25:34] = wide_mask[-2:] = narrow_mask[:20, 31:34] = narrow_mask[50, 0] = True
    result = ll.deconvolve(
        make_frame(), PSF, CAMERA, mask=wide_mask | narrow_mask, chunks=chunks, **RICHARDSON_LUCY
    )
    assert_array_equal(np.isnan(result), wide_mask)


def test_fill_missing_fills_every_hole_alike_in_any_tiling():
    image = np.pad(make_frame(), ((0, 100), (0, 0)), constant_values=np.nan)
    whole, tiled = (
        ll.denoise(image, CAMERA, method=TileRecorder(), fill_missing=True, chunks=n) for n in (None, 32)
    )
    assert_array_equal(whole, tiled)
    assert_allclose(whole[:72], 114)
    assert_allclose(whole[72:], np.nanmedian(image))


@pytest.mark.parametrize("model", [ll.NoiseModel(2, 2e9 + 100, 2), ll.NoiseModel(0, 0, 25)])
def test_large_offset_gives_float64_and_keeps_the_signal(model):
    image = make_frame().round().astype(np.int32)
    result = ll.denoise(image + 2 * 10**9, model, method=lambda tile: tile)
    assert result.dtype == np.float64
    assert_allclose(result - 2e9, image, atol=1)
    assert ll.denoise(image, CAMERA, method=TileRecorder()).dtype == np.float32


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fill_missing", "yes"),
        ("return_std", "no"),
        ("mosaic", "RGB"),
        ("keep_flux", 1e6),
        ("target_fwhm", -1),
        ("target_fwhm", 2),
    ],
)
def test_invalid_keyword_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        ll.deconvolve(make_frame(), PSF, CAMERA, method="tv", **{name: value})


def test_keep_flux_restores_the_aperture_sums_of_a_deconvolution():
    photons = np.full((96, 96), 10.0)
    photons[12::24, 12::24] += 2000
    image, y, x = ll.simulate(photons, CAMERA, psf=PSF), *np.ogrid[-12:84, -12:84]
    aperture_mask = np.hypot((y + 12) % 24 - 12, (x + 12) % 24 - 12) <= 3
    options = {"method": {"name": "richardson_lucy", "iterations": 1, "floor": 10}}
    lost, kept = (
        abs(
            (ll.deconvolve(image, PSF, CAMERA, keep_flux=radius, **options) - 120)[aperture_mask].sum()
            / 64000
            - 1
        )
        for radius in (None, 3)
    )
    assert kept < 0.6 * lost
