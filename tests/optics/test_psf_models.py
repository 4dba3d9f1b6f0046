import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal
from scipy.special import j0, j1

import lowlight as ll
from lowlight.api.psf.origin import describe_psf
from lowlight.optics.point_sources import measure_fwhm


def compute_radii(psf):
    return np.hypot(*(np.mgrid[: psf.shape[-2], : psf.shape[-1]] - psf.shape[-1] // 2))


def compute_airy_pattern(argument):
    return (2 * j1(np.maximum(argument, 1e-9)) / np.maximum(argument, 1e-9)) ** 2


def measure_central_fwhm(psf):
    return measure_fwhm(psf, [size // 2 for size in psf.shape])


def test_gaussian_has_requested_variance_along_each_axis():
    psf = ll.psf.gaussian((1, 2, 3))
    for offsets, sigma in zip(np.indices(psf.shape), (1, 2, 3), strict=True):
        assert (psf * (offsets - offsets.max() // 2) ** 2).sum() == pytest.approx(sigma**2, rel=2e-3)


def test_box_is_uniform():
    assert_allclose(ll.psf.box((2, 5)), np.full((2, 5), 0.1))


def test_moffat_has_requested_fwhm_and_analytic_peak():
    psf, alpha = ll.psf.moffat(8, beta=3), 4 / np.sqrt(2 ** (1 / 3) - 1)
    assert_allclose(measure_central_fwhm(psf), 8, rtol=1e-3)
    assert psf.max() == pytest.approx(2 / (np.pi * alpha**2), rel=3e-3)


def test_airy_encircled_energy_matches_rayleigh_formula():
    psf = ll.psf.airy(12)

    def compute_encircled_energy(airy_radii):
        return 1 - j0(3.8317 * airy_radii) ** 2 - j1(3.8317 * airy_radii) ** 2

    fraction = psf[compute_radii(psf) <= 12].sum() / psf[compute_radii(psf) <= 84].sum()
    assert fraction == pytest.approx(compute_encircled_energy(1) / compute_encircled_energy(7), rel=2e-3)
    assert measure_central_fwhm(ll.psf.airy(12, obscuration=0.4))[0] < 0.95 * measure_central_fwhm(psf)[0]


def test_coarse_pixels_integrate_the_profile():
    binned = ll.psf.airy(7.5, shape=55).reshape(11, 5, 11, 5).sum(axis=(1, 3))
    assert_allclose(ll.psf.airy(1.5, shape=11), binned, atol=0.01 * binned.max())


def test_scalar_widefield_focal_plane_is_airy_pattern():
    psf = ll.psf.widefield(1.2, 0.5, 0.02, shape=61, vectorial=False)
    assert_allclose(
        psf / psf.max(), compute_airy_pattern(2 * np.pi * 1.2 / 0.5 * 0.02 * compute_radii(psf)), atol=0.01
    )


def test_widefield_axial_profile_is_sinc_squared_at_low_na():
    psf = ll.psf.widefield(0.1, 0.5, 0.2, 10, 1.0, shape=(41, 3, 3))[:, 1, 1]
    assert_allclose(psf / psf.max(), np.sinc(0.1**2 * 10 * np.arange(-20, 21) / (2 * 0.5)) ** 2, atol=0.01)


def test_widefield_planes_have_equal_flux():
    plane_fluxes = ll.psf.widefield(0.8, 0.5, 0.1, 0.3, 1.33, shape=(9, 201, 201)).sum(axis=(1, 2))
    assert_allclose(plane_fluxes, 1 / 9, rtol=0.01)


def test_depth_broadens_psf_only_with_index_mismatch_and_preserves_peak_position():
    def compute_psf(**options):
        return ll.psf.widefield(1.3, 0.5, 0.08, 0.15, 1.515, shape=(31, 31, 31), **options)

    assert_allclose(compute_psf(depth=20), compute_psf(), atol=1e-6)
    aberrated = compute_psf(depth=20, sample_index=1.33)
    assert np.unravel_index(aberrated.argmax(), aberrated.shape) == (15, 15, 15)
    assert measure_central_fwhm(aberrated)[0] > 1.3 * measure_central_fwhm(compute_psf())[0]


@pytest.mark.parametrize("pinhole", [0, 1, 3])
def test_confocal_equals_excitation_times_pinhole_detection(pinhole):
    distance = 0.01 * compute_radii(np.empty((301, 301)))
    excitation, emission = (
        compute_airy_pattern(2 * np.pi * distance / wavelength) for wavelength in (0.488, 0.52)
    )
    expected = (excitation * signal.fftconvolve(emission, distance <= pinhole * 0.61 * 0.52, "same"))[
        110:191, 110:191
    ]
    psf = ll.psf.confocal(1.0, 520, 488, 0.01, pinhole=pinhole, shape=81, vectorial=False)
    assert_allclose(psf / psf.max(), expected / expected.max(), atol=0.01)


def make_microscope_stack(**optics):
    return ll.Stack(
        np.zeros((2, 8, 16, 16)), "CZYX", (1, 0.3, 0.1, 0.1), ("", "um", "um", "um"), {"optics": optics}
    )


def test_model_reads_optics_of_each_channel_from_metadata():
    image = make_microscope_stack(na=1.2, immersion_index=1.33, emission=[0.45, 0.65])
    psf = ll.psf.model("widefield", image, shape=(9, 21, 21))
    assert (psf.axes, psf.scale) == ("CZYX", image.scale)
    assert_allclose(psf.data[1], ll.psf.widefield(1.2, 0.65, 0.1, 0.3, 1.33, shape=(9, 21, 21)))


def test_missing_optics_error_names_parameters_and_channel():
    with pytest.raises(ll.psf.MissingOptics, match="numerical aperture") as exception_info:
        ll.psf.model("confocal", ll.Stack(np.zeros((8, 16, 16)), "ZYX"), emission=0.5)
    assert exception_info.value.names == ("na", "excitation", "pixel_size", "z_step", "immersion_index")
    with pytest.raises(ll.psf.MissingOptics, match="channel 1 needs emission"):
        ll.psf.model("widefield", make_microscope_stack(na=1.2, immersion_index=1.33, emission=[0.45, None]))


@pytest.mark.parametrize(
    ("call", "expected_text"),
    [
        (lambda: ll.psf.gaussian(0), "sigma"),
        (lambda: ll.psf.gaussian(1e6), "too large"),
        (lambda: ll.psf.box(2.5), "whole"),
        (lambda: ll.psf.moffat(3, beta=1), "beta"),
        (lambda: ll.psf.widefield(1.4, 0.5, 0.1, 0.3, 1.33), "immersion_index"),
        (lambda: ll.psf.widefield(1.4, 0.5, 130), "pixel_size"),
        (lambda: ll.psf.widefield(1.4, 0.5, 0.1, 300, 1.5), "z_step"),
        (lambda: ll.psf.confocal(1.4, 0.5, 0.48, 0.1, pinhole=50), "Airy units"),
        (lambda: ll.psf.widefield(1.2, 0.5, 0.1, astigmatism=0.1), "astigmatism"),
        (lambda: ll.psf.widefield(1.2, 0.5, 0.1, spherical_aberration=40), "spherical_aberration"),
        (lambda: ll.psf.spinning_disk(1.2, 0.5, 0.48, 0.1, pinhole_spacing=250), "pinhole_spacing"),
        (lambda: ll.psf.light_sheet(1.0, 0.5, 0, 0.1), "sheet_thickness"),
        (lambda: ll.psf.model("auto", make_microscope_stack(modality="sted")), "sted"),
        (lambda: ll.psf.model("gaussian", sigma=1, na=1), "no parameter na"),
    ],
)
def test_invalid_parameter_raises_value_error(call, expected_text):
    with pytest.raises(ValueError, match=expected_text):
        call()


@pytest.mark.parametrize(("axes", "is_volume"), [("QYX", True), ("ZYX", True), ("TYX", False)])
def test_model_treats_unnamed_axis_as_z(axes, is_volume):
    optics = {"na": 1.2, "immersion_index": 1.33, "emission": [0.52]}
    image = ll.Stack(np.zeros((8, 16, 16)), axes, (0.3, 0.1, 0.1), ("um",) * 3, {"optics": optics})
    assert ("z_step" in ll.psf.optics_of(image)) == is_volume
    assert ll.psf.is_volume(ll.psf.model("widefield", image)) == is_volume
    assert ll.psf.is_volume(ll.psf.prepare("widefield", image)[0]) == is_volume
    assert ll.psf.model("widefield", image, axes="QYX").axes == "YX"


def compute_dipole_psf(na, index, wavelength, pixel_size, focus_positions, size, compute_wavefront):
    """Sum the plane waves of a Cartesian pupil, for two polarisations and three field components."""
    pupil_y, pupil_x = np.meshgrid(*[np.linspace(-1, 1, 200)] * 2, indexing="ij")
    rho, azimuth = np.hypot(pupil_y, pupil_x), np.arctan2(pupil_y, pupil_x)
    sine = np.minimum(rho, 1) * na / index
    cosine = np.sqrt(1 - sine**2)
    radial = np.array([cosine * np.cos(azimuth), cosine * np.sin(azimuth), sine])
    tangential = np.array([-np.sin(azimuth), np.cos(azimuth), 0 * sine])
    angles = (azimuth, azimuth + np.pi / 2)
    fields = np.concatenate([radial * np.cos(angle) - tangential * np.sin(angle) for angle in angles])
    positions = pixel_size * (np.arange(size) - size // 2)
    transform = np.exp(2j * np.pi * na / wavelength * positions[:, None] * pupil_x[0])
    planes = []
    for position in focus_positions:
        phase = 2 * np.pi / wavelength * (compute_wavefront(rho, azimuth) - position * index * cosine)
        pupil = fields * (rho <= 1) / np.sqrt(cosine) * np.exp(1j * phase)
        planes.append((np.abs(transform @ pupil @ transform.T) ** 2).sum(axis=0))
    return np.array(planes) / np.sum(planes)


def test_vectorial_astigmatic_psf_equals_sum_of_plane_waves():
    def compute_wavefront(rho, azimuth):
        return np.sqrt(6) * rho**2 * (0.04 * np.cos(2 * azimuth) - 0.03 * np.sin(2 * azimuth))

    expected = compute_dipole_psf(1.4, 1.515, 0.52, 0.025, [-0.2, 0.1, 0.4], 41, compute_wavefront)
    psf = ll.psf.widefield(
        1.4, 0.52, 0.025, 0.3, 1.515, shape=(3, 41, 41), astigmatism=(0.04, -0.03), defocus=0.1
    )
    assert_allclose(psf, expected, atol=0.01 * expected.max())


@pytest.mark.parametrize(("na", "index", "expected_ratio"), [(0.3, 1.0, 1.005), (1.4, 1.515, 1.11)])
def test_polarisation_broadens_psf_only_at_high_na(na, index, expected_ratio):
    vectorial, scalar = (
        measure_central_fwhm(ll.psf.widefield(na, 0.52, 0.02 / na, None, index, shape=31, vectorial=flag))[0]
        for flag in (True, False)
    )
    assert vectorial / scalar == pytest.approx(expected_ratio, abs=0.02)


def test_spherical_aberration_lowers_peak_by_marechal_formula():
    def compute_peak(error):
        psf = ll.psf.widefield(0.3, 0.5, 0.25, None, 1.0, shape=151, spherical_aberration=error)
        return psf.max()

    assert compute_peak(0.03) / compute_peak(0) == pytest.approx(np.exp(-((2 * np.pi * 0.06) ** 2)), rel=0.01)


def test_astigmatic_confocal_equals_excitation_times_pinhole_detection():
    options = {"astigmatism": (0.03, 0.03), "defocus": 0.2, "immersion_index": 1.33}
    excitation, emission = (ll.psf.widefield(1.0, item, 0.02, shape=121, **options) for item in (488, 520))
    expected = excitation * signal.fftconvolve(
        emission, 0.02 * compute_radii(emission) <= 0.305 * 0.52, "same"
    )
    expected = expected[30:-30, 30:-30]
    psf = ll.psf.confocal(1.0, 520, 488, 0.02, pinhole=0.5, shape=61, **options)
    assert_allclose(psf / psf.max(), expected / expected.max(), atol=0.01)


def test_two_photon_psf_is_squared_excitation():
    expected = ll.psf.widefield(1.0, 920, 0.04, 0.5, 1.33, shape=(9, 41, 41)) ** 2
    psf = ll.psf.two_photon(1.0, 920, 0.04, 0.5, 1.33, shape=(9, 41, 41))
    assert_allclose(psf / psf.max(), expected / expected.max(), atol=0.005)


def test_light_sheet_plane_flux_has_fwhm_of_sheet():
    plane_fluxes = ll.psf.light_sheet(0.8, 0.5, 2.0, 0.15, 0.2, 1.33).sum(axis=(1, 2))
    assert measure_central_fwhm(plane_fluxes)[0] * 0.2 == pytest.approx(2.0, rel=0.01)


@pytest.mark.parametrize("spacing", [4, 6])
def test_spinning_disk_passes_fill_factor_of_defocused_light(spacing):
    arguments, shape = (1.0, 520, 488, 0.2, 6, 1.33), (3, 101, 101)
    disk = ll.psf.spinning_disk(*arguments, pinhole_spacing=spacing, shape=shape).sum(axis=(1, 2))
    confocal = ll.psf.confocal(*arguments, shape=shape).sum(axis=(1, 2))
    # A pinhole of 1 Airy unit passes 56 % of the light of a thin layer in focus.
    fill_factor = np.pi / (2 * np.sqrt(3) * spacing**2)
    assert disk[0] / disk[1] == pytest.approx(fill_factor / 0.56, rel=0.2)
    assert confocal[0] / confocal[1] < 0.25 * disk[0] / disk[1]


@pytest.mark.parametrize(
    ("modality", "expected_name"),
    [
        (None, "widefield"),
        ("confocal", "confocal"),
        ("spinning_disk", "spinning_disk"),
        ("two_photon", "two_photon"),
    ],
)
def test_automatic_model_reads_modality_pinhole_and_immersion(modality, expected_name):
    optics = {"na": 1.2, "emission": [0.52] * 2, "excitation": [0.48] * 2, "pinhole": [2.0] * 2}
    psf = ll.psf.model("auto", make_microscope_stack(modality=modality, immersion="water", **optics), shape=9)
    description = describe_psf(psf)
    assert (description["name"], description["immersion_index"]) == (expected_name, 1.333)
    assert description.get("pinhole") == (2.0 if expected_name in ("confocal", "spinning_disk") else None)


def test_widefield_model_spans_depth_of_image():
    image = ll.Stack(np.zeros((70, 8, 8)), "ZYX", (0.1, 0.3, 0.3), ("um",) * 3)
    assert len(ll.psf.model("widefield", image, na=0.7, emission=0.6, immersion_index=1).data) == 139


@pytest.mark.parametrize(
    "psf",
    [
        ll.psf.gaussian(np.array([1, 2, 3])),
        ll.psf.confocal(1.2, 520, 488, 0.1, 0.3, 1.33, astigmatism=(0.02, 0)),
        ll.psf.model("widefield", make_microscope_stack(na=1.2, immersion_index=1.33, emission=[0.6, 0.6])),
    ],
)
def test_description_of_model_repeats_its_kernel(psf):
    description, image = json.loads(json.dumps(describe_psf(psf))), make_microscope_stack()
    assert ll.psf.is_volume(description)
    np.testing.assert_array_equal(ll.psf.prepare(description, image)[0], ll.psf.prepare(psf, image)[0])


def test_modified_model_is_described_as_array():
    psf = ll.psf.moffat(3)
    assert describe_psf(psf) == {"name": "moffat", "fwhm": 3, "beta": 2.5}
    assert describe_psf(psf**2)["name"] == describe_psf(psf[1:])["name"] == "array"
    assert type(psf.sum()) is np.float32
    psf[0] = 0
    assert describe_psf(psf)["name"] == "array"


@pytest.mark.parametrize(
    ("pixel_size", "z_step", "expected_names"),
    [(0.13, 0.3, []), (0.3, 0.3, ["pixel_size"]), (0.1, 1.0, ["z_step"])],
)
def test_coarse_voxels_are_reported(pixel_size, z_step, expected_names):
    psf = ll.psf.widefield(1.4, 0.52, pixel_size, z_step, 1.515, shape=(5, 9, 9))
    notes = ll.psf.prepare(psf, np.zeros((8, 16, 16)))[1]
    assert [note.split(": ")[1].split()[0] for note in notes] == expected_names
