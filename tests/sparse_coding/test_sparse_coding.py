import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lowlight.sparse.dictionary import PLANE_PATCH, VOLUME_PATCH, Dictionary
from lowlight.sparse.ksvd import learn_atoms
from lowlight.sparse.omp import SparseCoder
from lowlight.sparse.patches import PatchApproximator, StoppingCriteria


def make_random_atoms(rng, atom_count, sample_count):
    atoms = rng.normal(size=(atom_count, sample_count))
    return atoms / np.linalg.norm(atoms, axis=1, keepdims=True)


def make_sparse_signals(rng, atoms, signal_count, atoms_per_signal):
    indices = np.argsort(rng.random((signal_count, len(atoms))), axis=1)[:, :atoms_per_signal]
    values = rng.uniform(1, 2, indices.shape) * rng.choice([-1, 1], indices.shape)
    return indices, values, np.einsum("ik,ikn->in", values, atoms[indices]).astype(np.float32)


def test_omp_recovers_known_code():
    rng = np.random.default_rng(0)
    atoms = make_random_atoms(rng, 256, 64)
    indices, values, signals = make_sparse_signals(rng, atoms, 203, 3)
    code = SparseCoder(atoms).encode_signals(signals, 10)
    expected, recovered = np.zeros((2, 203, 256))
    np.put_along_axis(expected, indices, values, axis=1)
    np.add.at(recovered, (np.arange(203)[:, None], code.indices), code.values)
    assert_allclose(recovered, expected, atol=1e-4)
    assert np.mean(code.counts == 3) > 0.95


@pytest.mark.parametrize(("atom_count", "sample_count"), [(70, 20), (130, 37)])
def test_omp_selects_atom_that_minimises_residual(atom_count, sample_count):
    rng = np.random.default_rng(1)
    atoms, signals = make_random_atoms(rng, atom_count, sample_count), rng.normal(size=(5, sample_count))
    coder = SparseCoder(atoms)
    for signal, decoded in zip(signals, coder.decode_signals(coder.encode_signals(signals, 4)), strict=True):
        selected = []
        for _ in range(4):
            fits = [
                np.linalg.pinv(atoms[[*selected, n]]) @ atoms[[*selected, n]] @ signal
                for n in range(atom_count)
            ]
            selected.append(np.argmin(np.square(fits - signal).sum(axis=1)))
        assert_allclose(decoded, fits[selected[-1]], atol=1e-4)


def test_omp_stops_at_tolerance_or_min_error_reduction():
    signals, coder = np.array([[4, 3, 2, 1, 0]] * 4 + [[0] * 5]), SparseCoder(np.eye(5))
    assert coder.encode_signals(signals, 5, [31, 14.5, 5.5, 0, 0]).counts.tolist() == [0, 1, 2, 4, 0]
    assert coder.encode_signals(signals, 5, 0.5, min_error_reduction=10).counts[0] == 2


def test_ksvd_recovers_generating_dictionary():
    rng = np.random.default_rng(2)
    atoms = make_random_atoms(rng, 50, 20)
    signals = make_sparse_signals(rng, atoms, 3000, 3)[2] + rng.normal(0, 0.02, (3000, 20)).astype(np.float32)
    learned_atoms = learn_atoms(signals, make_random_atoms(rng, 50, 20), 60, 3)
    assert (np.abs(atoms @ learned_atoms.T).max(axis=1) > 0.99).mean() >= 0.9


@pytest.mark.parametrize(("patch_shape", "shape"), [(PLANE_PATCH, (2, 70, 33)), (VOLUME_PATCH, (5, 41, 3))])
@pytest.mark.parametrize("stride", [1, 2])
def test_exact_coding_reproduces_image_for_any_worker_count(patch_shape, shape, stride):
    image = np.random.default_rng(3).normal(5, 1, shape).astype(np.float32)
    serial, parallel = (
        PatchApproximator(Dictionary.dct(patch_shape), worker_count).approximate_block(
            image, StoppingCriteria(1e-3), None, (stride,) * 3, (1, 0, 1)
        )
        for worker_count in (1, 2)
    )
    assert_allclose(serial, image, atol=1e-2)
    assert_array_equal(serial, parallel)
