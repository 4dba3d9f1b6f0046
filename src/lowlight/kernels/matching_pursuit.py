"""Batch orthogonal matching pursuit (Rubinstein, Zibulevsky and Elad 2008), in its order-recursive form.

A signal is correlated with the atoms once. After that the pursuit uses only the Gram matrix G: with
qₖ the correlations of the k-th orthonormalised atom with every atom, and j the atom just selected,

    qₖ = (Gⱼ − Σᵢ qᵢⱼ·qᵢ) / √nⱼ,    c −= (cⱼ/√nⱼ)·qₖ,    n −= qₖ²

where c holds the residual's correlations and n each atom's squared distance from the span of the selected
atoms. The next atom is the one with the largest score c²/n, by which it reduces the squared residual.
"""

import numpy as np
from numpy.typing import NDArray

from lowlight.core.types import Array, Float32Array
from lowlight.kernels.jit import compile_inline, compile_kernel
from lowlight.kernels.simd import (
    HAS_AVX512,
    LANE_COUNT,
    Index,
    Pointer,
    Scalar,
    Vector,
    allocate_aligned,
    trace_intrinsic,
)

_PANEL_VECTOR_COUNT = 4
_PANEL_SIZE = _PANEL_VECTOR_COUNT * LANE_COUNT  # atoms that one step of the pursuit processes together
# A group of signals is correlated with a strip of atoms at once; these sizes keep the sums in registers.
_GROUP_SIZE, _STRIP_VECTOR_COUNT = 4, 4 if HAS_AVX512 else 1
_STRIP_SIZE = _STRIP_VECTOR_COUNT * LANE_COUNT
_BATCH_SIZE = 16  # signals that are correlated with the atoms before any is pursued
_TAG_BITS = 11  # an atom's index is stored in the lowest bits of its score
MAX_DICTIONARY_SIZE = 1 << _TAG_BITS
# An atom whose squared distance from the span of the selected atoms is smaller would amplify rounding errors.
_MIN_SQUARED_DISTANCE = 1e-4
# The fraction of a signal's energy that float32 cannot distinguish from zero.
_ROUNDING_FRACTION = 1e-6


class PackedAtoms:
    """Atoms in the aligned layouts that `run_pursuit` reads, padded with zero atoms to whole panels.

    Parameters
    ----------
    atoms : ndarray
        Shape (atoms, samples), with rows of unit norm. At most `MAX_DICTIONARY_SIZE` rows.
    """

    def __init__(self, atoms: Array):
        atom_count, sample_count = atoms.shape
        if atom_count > MAX_DICTIONARY_SIZE:
            raise ValueError(f"atoms may have at most {MAX_DICTIONARY_SIZE} rows, not {atom_count}")
        padded_count = -(-atom_count // _PANEL_SIZE) * _PANEL_SIZE
        self.atoms = allocate_aligned(padded_count, sample_count)
        self.atoms[:atom_count] = atoms
        self.strips = allocate_aligned(padded_count // _STRIP_SIZE, sample_count, _STRIP_SIZE)
        self.strips[...] = self.atoms.reshape(-1, _STRIP_SIZE, sample_count).transpose(0, 2, 1)
        self.gram = allocate_aligned(padded_count, padded_count)
        np.matmul(self.atoms, self.atoms.T, out=self.gram)


def run_pursuit(
    atoms: PackedAtoms, signals: Float32Array, tolerances: Float32Array, min_error_reduction: float,
    indices: NDArray[np.int32], values: Float32Array, counts: NDArray[np.int32],
) -> None:  # fmt: skip
    """Write the sparse code of each signal to `indices`, `values` and `counts`.

    Parameters
    ----------
    atoms : PackedAtoms
    signals : ndarray
        Contiguous, of shape (signals, samples).
    tolerances : ndarray
        The squared residual at which each signal's pursuit stops.
    min_error_reduction : float
        A pursuit also stops if the next atom reduces the squared residual by less than this many tolerances.
    indices, values : ndarray
        Outputs of shape (signals, maximum atom count): the selected atoms and their coefficients.
    counts : ndarray
        Output of shape (signals,): the number of selected atoms.
    """
    workspace = allocate_aligned(_BATCH_SIZE + 1 + indices.shape[1], len(atoms.gram))
    _encode_signals(
        signals, tolerances, float(min_error_reduction), atoms.strips, atoms.gram, workspace,
        np.empty(_BATCH_SIZE, np.float32), np.zeros(_BATCH_SIZE, np.int32), indices, values, counts,
    )  # fmt: skip


@trace_intrinsic(vector_count=_GROUP_SIZE * _STRIP_VECTOR_COUNT)
def _make_sums(value: Vector) -> tuple[Vector, ...]:
    return (value,) * (_GROUP_SIZE * _STRIP_VECTOR_COUNT)


@trace_intrinsic(vector_count=_GROUP_SIZE * _STRIP_VECTOR_COUNT)
def _accumulate_products(
    sums: tuple[Vector, ...], strips: Pointer, offset: Index, signals: Pointer,
    signal_offsets: tuple[Index, ...], sample_index: Index,
) -> tuple[Vector, ...]:  # fmt: skip
    """Add the products of one sample of a group of signals with that sample of a strip of atoms."""
    atoms = [(strips + offset).load(LANE_COUNT * v) for v in range(_STRIP_VECTOR_COUNT)]
    samples = [signals.load_broadcast(signal_offset + sample_index) for signal_offset in signal_offsets]
    return tuple(
        total + samples[i // _STRIP_VECTOR_COUNT] * atoms[i % _STRIP_VECTOR_COUNT]
        for i, total in enumerate(sums)
    )


@trace_intrinsic
def _store_sums(correlations: Pointer, offset: Index, stride: Index, sums: tuple[Vector, ...]) -> None:
    for i, total in enumerate(sums):
        row, v = divmod(i, _STRIP_VECTOR_COUNT)
        (correlations + offset + stride * row).store(LANE_COUNT * v, total)


@trace_intrinsic
def _make_vector(value: Vector) -> Vector:
    return value


def _select_larger(first: Vector, second: Vector) -> Vector:
    return first.sort_pair(second)[1]


def _update_best_scores(best_scores: Vector, scores: list[Vector], offset: Index) -> Vector:
    a, b, c, d = (score.tag_with_index(offset + LANE_COUNT * v, _TAG_BITS) for v, score in enumerate(scores))
    return _select_larger(best_scores, _select_larger(_select_larger(a, b), _select_larger(c, d)))


@trace_intrinsic
def _initialise_panel(best_scores: Vector, correlations: Pointer, norms: Pointer, offset: Index) -> Vector:
    """Set n to 1 in a panel of atoms, and score the panel against a new signal."""
    panel = [(correlations + offset).load(LANE_COUNT * v) for v in range(_PANEL_VECTOR_COUNT)]
    for v in range(_PANEL_VECTOR_COUNT):
        (norms + offset).store(LANE_COUNT * v, best_scores.make_constant(1.0))
    return _update_best_scores(best_scores, [correlation * correlation for correlation in panel], offset)


@trace_intrinsic(vector_count=_PANEL_VECTOR_COUNT)
def _load_panel(matrix: Pointer, offset: Index) -> tuple[Vector, ...]:
    return tuple((matrix + offset).load(LANE_COUNT * v) for v in range(_PANEL_VECTOR_COUNT))


@trace_intrinsic(vector_count=_PANEL_VECTOR_COUNT)
def _subtract_projection(
    panel: tuple[Vector, ...], basis: Pointer, offset: Index, weight: Vector
) -> tuple[Vector, ...]:
    return tuple(vector - weight * (basis + offset).load(LANE_COUNT * v) for v, vector in enumerate(panel))


@trace_intrinsic
def _update_panel(
    best_scores: Vector, panel: tuple[Vector, ...], scale: Vector, coefficient: Vector,
    basis: Pointer, row_offset: Index, correlations: Pointer, norms: Pointer, offset: Index,
) -> Vector:  # fmt: skip
    """Store a panel of qₖ, update c and n in it, and score it."""
    scores = []
    for v, unscaled in enumerate(panel):
        projection, index = unscaled * scale, offset + LANE_COUNT * v
        correlation = correlations.load(index) - coefficient * projection
        norm = norms.load(index) - projection * projection
        basis.store(row_offset + index, projection)
        correlations.store(index, correlation)
        norms.store(index, norm)
        scores.append((norm > _MIN_SQUARED_DISTANCE).select(correlation * correlation / norm, 0.0))
    return _update_best_scores(best_scores, scores, offset)


@trace_intrinsic
def _reduce_maximum(scores: Vector) -> Scalar:
    return scores.reduce_lanes(_select_larger).extract_lane()


@compile_inline
def _encode_signal(
    gram: Float32Array, correlations: Float32Array, energy: float, tolerance: float,
    min_error_reduction: float, basis: Float32Array, norms: Float32Array,
    indices: NDArray[np.int32], values: Float32Array,
) -> int:  # fmt: skip
    """Fill `indices` and `values` for one signal, and return the number of selected atoms."""
    width, atom_count = len(gram), 0
    min_score = max(min_error_reduction * tolerance, _ROUNDING_FRACTION * energy, 1e-30)
    best_scores = _make_vector(0.0)
    for offset in range(0, width, _PANEL_SIZE):
        best_scores = _initialise_panel(best_scores, correlations, norms, offset)
    while True:
        score = np.float32(_reduce_maximum(best_scores))
        if not score > min_score:
            break
        atom_index = score.view(np.int32) & (MAX_DICTIONARY_SIZE - 1)
        scale = np.float32(1) / np.sqrt(norms[atom_index])
        coefficient = correlations[atom_index] * scale
        indices[atom_count], values[atom_count] = atom_index, coefficient
        energy -= coefficient * coefficient
        atom_count += 1
        if atom_count == len(indices) or energy <= tolerance:
            basis[atom_count - 1, atom_index] = 1 / scale
            break
        best_scores, row_offset = _make_vector(0.0), (atom_count - 1) * width
        for offset in range(0, width, _PANEL_SIZE):
            panel = _load_panel(gram, atom_index * width + offset)
            for i in range(atom_count - 1):
                panel = _subtract_projection(panel, basis, i * width + offset, basis[i, atom_index])
            best_scores = _update_panel(
                best_scores, panel, scale, coefficient, basis, row_offset, correlations, norms, offset
            )
    for k in range(atom_count - 1, -1, -1):  # back substitution, from the orthonormal basis to the atoms
        values[k] /= basis[k, indices[k]]
        for i in range(k):
            values[i] -= values[k] * basis[i, indices[k]]
    return atom_count


@compile_kernel
def _encode_signals(
    signals: Float32Array, tolerances: Float32Array, min_error_reduction: float, strips: Float32Array,
    gram: Float32Array, workspace: Float32Array, energies: Float32Array, batch: NDArray[np.int32],
    indices: NDArray[np.int32], values: Float32Array, counts: NDArray[np.int32],
) -> None:  # fmt: skip
    signal_count, size = signals.shape
    width, norms, basis = len(gram), workspace[_BATCH_SIZE], workspace[_BATCH_SIZE + 1 :]
    signal_index = 0
    while signal_index < signal_count:
        batch_size = 0
        # Most patches of an image are within their tolerance with no atom, so only the others are batched.
        while signal_index < signal_count and batch_size < _BATCH_SIZE:
            energy = np.float32(0)
            for n in range(size):
                energy += signals[signal_index, n] * signals[signal_index, n]
            counts[signal_index] = 0
            if energy > tolerances[signal_index]:
                batch[batch_size], energies[batch_size] = signal_index, energy
                batch_size += 1
            signal_index += 1
        for offset in range(0, width, _STRIP_SIZE):
            for b in range(0, batch_size, _GROUP_SIZE):  # signals of earlier batches pad a partial group
                starts = (batch[b] * size, batch[b + 1] * size, batch[b + 2] * size, batch[b + 3] * size)
                sums = _make_sums(0.0)
                for n in range(size):
                    sums = _accumulate_products(
                        sums, strips, offset * size + n * _STRIP_SIZE, signals, starts, n
                    )
                _store_sums(workspace, b * width + offset, width, sums)
        for b in range(batch_size):
            i = batch[b]
            counts[i] = _encode_signal(
                gram, workspace[b], energies[b], tolerances[i], min_error_reduction, basis, norms,
                indices[i], values[i],
            )  # fmt: skip


@compile_kernel
def accumulate_atoms(
    atoms: Float32Array, indices: NDArray[np.int32], values: Float32Array, counts: NDArray[np.int32],
    signals: Float32Array,
) -> None:  # fmt: skip
    """Add the linear combinations of `atoms` that a sparse code describes to `signals`.

    Parameters
    ----------
    atoms : ndarray
        Shape (atoms, samples).
    indices, values, counts : ndarray
        The outputs of `run_pursuit`.
    signals : ndarray
        Shape (signals, samples); updated in place.
    """
    for i in range(len(signals)):
        for k in range(counts[i]):
            atom_index, value = indices[i, k], values[i, k]
            for n in range(signals.shape[1]):
                signals[i, n] += value * atoms[atom_index, n]
