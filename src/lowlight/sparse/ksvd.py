"""K-SVD dictionary learning (Aharon, Elad and Bruckstein 2006)."""

import numpy as np

from lowlight.core.progress import ExecutionContext
from lowlight.core.types import Array, Float32Array, IntArray
from lowlight.kernels.atom_update import MIN_USAGE_COUNT, update_atoms
from lowlight.sparse.omp import SparseCoder

# Of two atoms with a higher absolute correlation one is redundant, and is replaced.
_MAX_COHERENCE = 0.99


def learn_atoms(
    signals: Float32Array,
    initial_atoms: Array,
    iteration_count: int,
    max_atom_count: int,
    tolerance: float = 0.0,
    min_error_reduction: float = 0.0,
    context: ExecutionContext | None = None,
) -> Float32Array:
    """Alternate between encoding `signals` and fitting each atom to the signals that use it.

    Parameters
    ----------
    signals : ndarray
        Shape (signals, samples).
    initial_atoms : ndarray
        Shape (atoms, samples), with rows of unit norm.
    iteration_count : int
    max_atom_count, tolerance, min_error_reduction
        The stopping criteria of `SparseCoder.encode_signals`.
    context : ExecutionContext, optional

    Returns
    -------
    ndarray
        The learned atoms, with the shape of `initial_atoms` and rows of unit norm.
    """
    context = context or ExecutionContext()
    atoms = np.array(initial_atoms, np.float32, order="C")
    for iteration in range(iteration_count):
        context.report_progress(iteration / iteration_count)
        coder = SparseCoder(atoms)
        code = coder.encode_signals(
            signals, max_atom_count, tolerance, min_error_reduction, context.worker_count
        )
        residuals = coder.decode_signals(code)
        np.subtract(signals, residuals, out=residuals)
        signal_indices, columns = np.nonzero(np.arange(code.counts.max(initial=0)) < code.counts[:, None])
        atom_indices = code.indices[signal_indices, columns].astype(np.int16)
        order = np.argsort(atom_indices, kind="stable")
        usage_counts = np.bincount(atom_indices, minlength=len(atoms))
        coefficients = code.values[signal_indices, columns][order]
        scratch = np.empty(atoms.shape[1], np.float32)
        update_atoms(atoms, residuals, signal_indices[order], coefficients, usage_counts, scratch)
        if iteration < iteration_count - 1:
            _replace_redundant_atoms(atoms, usage_counts, residuals, tolerance)
    return atoms


def _replace_redundant_atoms(
    atoms: Float32Array, usage_counts: IntArray, residuals: Float32Array, tolerance: float
) -> None:
    """Replace rarely used and duplicate atoms by the largest residuals that exceed twice `tolerance`."""
    is_duplicate = (np.triu(np.abs(atoms @ atoms.T), 1) > _MAX_COHERENCE).any(axis=0)
    redundant_indices = np.flatnonzero((usage_counts < MIN_USAGE_COUNT) | is_duplicate)
    energies = np.einsum("ij,ij->i", residuals, residuals)
    candidates = np.flatnonzero(energies > 2 * np.asarray(tolerance))
    selected = candidates[np.argsort(-energies[candidates], kind="stable")[: redundant_indices.size]]
    atoms[redundant_indices[: selected.size]] = residuals[selected] / np.sqrt(energies[selected])[:, None]
