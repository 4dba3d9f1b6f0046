"""Images of astropy and xarray go in with their mask, uncertainty, unit and axes, and keep their type."""

import json

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from astropy import units as u
from astropy.io import fits
from astropy.nddata import CCDData, InverseVariance, NDData, StdDevUncertainty
from astropy.utils.masked import Masked
from astropy.wcs import WCS
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll
from lowlight.api.denoise import plan_denoise

CAMERA = ll.NoiseModel(2, 100, 2)
IMAGE = ll.simulate(make_blobs((48, 64)), CAMERA)
MASK = np.broadcast_to(np.arange(64) // 8 == 2, IMAGE.shape)
CORRUPT_IMAGE = np.where(MASK, np.float32(60000), IMAGE)
OPERATIONS = {
    "denoise": lambda image: ll.denoise(image, CAMERA),
    "deconvolve": lambda image: ll.deconvolve(
        image, np.ones((3, 3)), CAMERA, method="richardson_lucy", iterations=2
    ),
    "anscombe": lambda image: ll.anscombe(image, CAMERA),
    "simulate": lambda image: ll.simulate(image, CAMERA),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("image_type", [CCDData, NDData])
def test_nddata_keeps_its_type_mask_wcs_and_keywords(operation, image_type):
    image = image_type(CORRUPT_IMAGE, mask=MASK, unit="electron", wcs=WCS(naxis=2), meta={"OBJECT": "M13"})
    result = OPERATIONS[operation](image)
    assert type(result) is image_type and result.wcs is image.wcs and result.meta["OBJECT"] == "M13"
    assert result.unit == {"anscombe": u.one, "simulate": u.adu}.get(operation, u.electron)
    assert_array_equal(result.mask, MASK)
    assert_array_equal(result.data, OPERATIONS[operation](np.where(MASK, np.nan, IMAGE)))
    assert image.meta == {"OBJECT": "M13"}


def test_noise_estimate_ignores_the_mask_of_a_container():
    assert (
        ll.estimate_noise(CCDData(CORRUPT_IMAGE, mask=MASK, unit="adu")).model
        == ll.estimate_noise(IMAGE, mask=MASK).model
    )


@pytest.mark.parametrize(
    "uncertainty",
    [
        StdDevUncertainty(np.full(IMAGE.shape, 0.008), unit="ks"),
        InverseVariance(np.full(IMAGE.shape, 1 / 64)),
    ],
)
def test_uncertainty_is_the_noise_and_becomes_the_error_map(uncertainty):
    result = ll.denoise(CCDData(IMAGE, unit="s", uncertainty=uncertainty))
    expected, std = ll.denoise(IMAGE, variance=64, return_std=True)
    assert type(result.uncertainty) is type(uncertainty)
    assert_allclose(result.data, expected, atol=0.01)
    assert_allclose(result.uncertainty.represent_as(StdDevUncertainty).array, std, rtol=0.01)


def test_quantities_keep_their_unit_and_convert_the_variance():
    result = ll.denoise(Masked(CORRUPT_IMAGE * u.mJy, MASK), variance=64e-6 * u.Jy**2)
    assert isinstance(result, Masked) and result.unit == u.mJy
    assert_array_equal(result.mask, MASK)
    assert_allclose(result.unmasked.value, ll.denoise(IMAGE, variance=64, mask=MASK), atol=0.01)
    with pytest.raises(ValueError, match="variance"):
        ll.denoise(IMAGE * u.mJy, variance=64 * u.mJy)


@pytest.mark.parametrize("hdu_type", [fits.ImageHDU, fits.CompImageHDU])
def test_hdu_keeps_its_header_and_is_written_losslessly(hdu_type, tmp_path):
    result = ll.denoise(hdu_type(IMAGE.astype(np.uint16), name="SCI"), CAMERA)
    assert type(result) is hdu_type
    fits.HDUList([fits.PrimaryHDU(), result]).writeto(tmp_path / "result.fits")
    pixels, header = fits.getdata(tmp_path / "result.fits", "SCI", header=True)
    assert_array_equal(
        pixels, ll.denoise(IMAGE.astype(np.uint16), **json.loads(header["LOWLIGHT"])["settings"])
    )


def test_write_keeps_the_mask_keywords_axes_and_record_of_a_container(tmp_path):
    frame = CCDData(IMAGE, mask=MASK, unit="electron", meta={"OBJECT": "M13"})
    ll.write(tmp_path / "a.fits", ll.anscombe(frame, CAMERA))
    stack = ll.read(tmp_path / "a.fits")
    assert_array_equal(np.isnan(stack.data), MASK)
    assert fits.getval(tmp_path / "a.fits", "OBJECT") == "M13"
    assert stack.metadata["lowlight"]["operation"] == "anscombe"
    coordinates = {"z": ("z", [0, 0.3], {"units": "um"})}
    ll.write(tmp_path / "b.tif", xr.DataArray(np.stack([IMAGE] * 2), coordinates, ("z", "y", "x")))
    assert ll.read(tmp_path / "b.tif").step("Z") == pytest.approx(0.3)


def test_data_array_gives_axes_and_scale_and_stays_lazy():
    coordinates = {"x": ("x", 65.0 * np.arange(48), {"units": "nm"}), "time": [0, 5]}
    image = xr.DataArray(
        da.from_array(np.stack([IMAGE] * 2)), coordinates, ("time", "x", "y"), attrs={"a": 1}
    )
    plan = plan_denoise(image, CAMERA, method=lambda tile: tile, mask=xr.DataArray(MASK.T, dims=("y", "x")))
    assert plan.image.axes == "TXY" and plan.image.stack.step("X") == pytest.approx(0.065)
    result = plan.get_result()
    assert isinstance(result.data, da.Array) and result.coords.equals(image.coords) and result.attrs["a"] == 1
    assert_array_equal(result.isnull()[1], MASK)
