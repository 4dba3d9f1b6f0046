import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lowlight as ll

NOISE = ll.NoiseModel(gain=1, read_noise=1)
POSITIONS = [(24, 14), (24, 48), (24, 81)]
OPTICS = {"na": 1.3, "emission": 0.52, "pixel_size": 0.1, "z_step": 0.5, "immersion_index": 1.515}


@pytest.fixture(scope="module")
def field():
    kernels = [[ll.psf.gaussian(sigma, shape=21) for sigma in np.linspace(1.2, 2.4, 4)]]
    return ll.psf.PSFField(kernels, [[0], np.linspace(10, 85, 4)])


@pytest.fixture(scope="module")
def stars(field):
    scene = np.full((1, 48, 96), 10, np.float32)
    scene[(0, *np.transpose(POSITIONS))] += 1e5
    return ll.simulate(field.apply_blur(scene)[0], NOISE)


def test_kernel_is_interpolated_between_nodes_and_constant_beyond(field):
    assert_allclose(field.get_kernel((7, 22.5)), field.kernels[0, :2].mean(axis=0), atol=1e-8)
    assert_array_equal(field.get_kernel((0, 500)), field.kernels[0, -1])


def test_fwhm_map_gives_each_node_width(field):
    assert_allclose(field.compute_fwhm_map()[0], 2.355 * np.linspace(1.2, 2.4, 4), rtol=0.01)


@pytest.mark.parametrize("column", [12, 47, 84])
def test_operator_blurs_a_point_with_its_own_kernel(field, column):
    scene = np.zeros((1, 31, 60), np.float32)
    scene[0, 15, 30] = 1
    blurred, expected = field.apply_blur(scene, origin=(0, 0, column - 30)), field.get_kernel((15, column))
    assert np.linalg.norm(blurred[0, 5:26, 20:41] - expected) < 0.011 * np.linalg.norm(expected)
    assert_allclose(blurred.sum(), 1, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
def test_operator_adjoint_matches_forward(device):
    if device != "cpu":
        pytest.importorskip("torch")
    from lowlight.backends import get_backend

    rng, backend = np.random.default_rng(0), get_backend(device)
    volume_field = ll.psf.PSFField(rng.random((2, 2, 2, 3, 4, 5)), [[0, 5], [2, 20], [0, 30]])
    operator = volume_field.create_operator((6, 20, 24), (1, 2, 3), backend=backend)
    volume, image = (rng.normal(size=s).astype(np.float32) for s in (operator.input_shape, (6, 20, 24)))
    forward = backend.to_numpy(operator.apply_forward(backend.from_numpy(volume)))
    adjoint = backend.to_numpy(operator.apply_adjoint(backend.from_numpy(image)))
    assert_allclose(np.vdot(forward, image), np.vdot(volume, adjoint), rtol=1e-3)


@pytest.mark.parametrize("method", ["richardson_lucy", {"name": "tv", "weight": 1e-3}], ids=["rl", "tv"])
def test_deconvolution_concentrates_stars_across_the_field(field, stars, method):
    def compute_lowest_fraction(psf):
        result = ll.deconvolve(stars, psf, NOISE, method=method, iterations=60, refine_psf=False) - 10
        return min(result[y - 1 : y + 2, x - 1 : x + 2].sum() for y, x in POSITIONS) / 1e5

    assert compute_lowest_fraction(field) > 0.8 > 0.6 > compute_lowest_fraction(field.mean_kernel[0])


def test_tiles_agree_with_the_whole_image(field, stars):
    whole, tiled = (
        ll.deconvolve(stars, field, NOISE, method="richardson_lucy", iterations=15, chunks=chunks)
        for chunks in (96, 32)
    )
    assert_allclose(tiled, whole, atol=0.005 * whole.max())


@pytest.mark.parametrize("suffix", [".fits", ".ome.tif"])
def test_stored_field_repeats_the_result(field, stars, suffix, tmp_path):
    ll.write(tmp_path / f"field{suffix}", field)
    results = [
        ll.deconvolve(stars, psf, NOISE, method="richardson_lucy", iterations=3)
        for psf in (field, ll.read(tmp_path / f"field{suffix}"))
    ]
    assert_array_equal(*results)


def test_depth_field_matches_the_model_at_each_depth():
    optics = OPTICS | {"sample_index": 1.34, "shape": (9, 15, 15)}
    field = ll.psf.compute_depth_field("widefield", np.zeros((21, 8, 8)), depth=2, **optics)
    for plane in (0, 20):
        expected = ll.psf.widefield(**optics, depth=2 + plane * 0.5 * 1.34 / 1.515)
        assert_allclose(field.get_kernel((plane, 0, 0)), expected, atol=1e-3 * expected.max())
    axial_widths = field.compute_fwhm_map("Z").ravel()
    assert axial_widths[-1] > 1.5 * axial_widths[0]
    with pytest.raises(ValueError, match="sample_index must differ"):
        ll.psf.compute_depth_field("widefield", np.zeros((21, 8, 8)), **OPTICS, shape=(9, 15, 15))


@pytest.mark.parametrize(
    ("kernels", "positions", "message"),
    [
        (np.ones((2, 2, 3, 3)), [[0, 1], [0]], "kernels has shape"),
        (np.ones((2, 1, 3, 3)), [[1, 0], [0]], "positions must be finite and increasing"),
        (np.zeros((1, 1, 3, 3)), [[0], [0]], "positive sum"),
        ([[np.ones((3, 3)), np.ones((5, 5))]], [[0], [0, 1]], "rectangular"),
    ],
)
def test_invalid_field_is_rejected(kernels, positions, message):
    with pytest.raises(ValueError, match=message):
        ll.psf.PSFField(kernels, positions)
