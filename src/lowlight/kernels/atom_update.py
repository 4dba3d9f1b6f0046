"""The dictionary update of K-SVD, with one power iteration in place of each SVD."""

import numpy as np

from lowlight.core.types import Float32Array, IntArray
from lowlight.kernels.jit import compile_kernel

MIN_USAGE_COUNT = 4
"""An atom fitted to fewer signals than this reproduces their noise, so it is not updated."""


@compile_kernel
def update_atoms(
    atoms: Float32Array, residuals: Float32Array, signal_indices: IntArray, coefficients: Float32Array,
    usage_counts: IntArray, new_atom: Float32Array,
) -> None:  # fmt: skip
    """Fit each atom and its coefficients, in turn, to the residual that its signals have without it.

    Parameters
    ----------
    atoms : ndarray
        Shape (atoms, samples), with rows of unit norm; updated in place.
    residuals : ndarray
        Shape (signals, samples); updated in place.
    signal_indices, coefficients : ndarray
        The signal and the value of each non-zero coefficient, sorted by atom.
    usage_counts : ndarray
        The number of non-zero coefficients of each atom.
    new_atom : ndarray
        Scratch space of shape (samples,).
    """
    sample_count, stop = len(new_atom), 0
    for atom_index in range(len(atoms)):
        start, stop = stop, stop + usage_counts[atom_index]
        if usage_counts[atom_index] < MIN_USAGE_COUNT:
            continue
        atom, weight = atoms[atom_index], np.float32(0)
        for n in range(sample_count):
            new_atom[n] = 0
        for k in range(start, stop):
            signal_index, coefficient = signal_indices[k], coefficients[k]
            weight += coefficient * coefficient
            for n in range(sample_count):
                new_atom[n] += coefficient * residuals[signal_index, n]
        squared_norm, overlap = np.float32(0), np.float32(0)
        for n in range(sample_count):
            new_atom[n] = atom[n] + new_atom[n] / weight
            squared_norm += new_atom[n] * new_atom[n]
        if not 0 < squared_norm < np.inf:
            continue
        for n in range(sample_count):
            new_atom[n] /= np.sqrt(squared_norm)
            overlap += new_atom[n] * atom[n]
        for k in range(start, stop):
            signal_index, coefficient = signal_indices[k], coefficients[k]
            new_coefficient = coefficient * overlap
            for n in range(sample_count):
                new_coefficient += residuals[signal_index, n] * new_atom[n]
            for n in range(sample_count):
                residuals[signal_index, n] += coefficient * atom[n] - new_coefficient * new_atom[n]
        for n in range(sample_count):
            atom[n] = new_atom[n]
