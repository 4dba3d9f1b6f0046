"""Sparse coding of signals by orthogonal matching pursuit (OMP)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowlight.core.parallel import map_in_threads
from lowlight.core.types import Array, Float32Array
from lowlight.kernels.matching_pursuit import PackedAtoms, accumulate_atoms, run_pursuit

_SIGNALS_PER_TASK = 4096


class SparseCode(NamedTuple):
    """Signal i is about the sum over k < ``counts[i]`` of ``values[i, k]`` times atom ``indices[i, k]``."""

    indices: NDArray[np.int32]
    values: Float32Array
    counts: NDArray[np.int32]


class SparseCoder:
    """Encodes signals as sparse linear combinations of atoms.

    Parameters
    ----------
    atoms : ndarray
        Shape (atoms, samples), with rows of unit norm.
    """

    def __init__(self, atoms: Array):
        self._packed_atoms = PackedAtoms(atoms)

    @property
    def atoms(self) -> Float32Array:
        """The atoms in aligned memory, followed by rows of zeros."""
        return self._packed_atoms.atoms

    def encode_signals(
        self,
        signals: Array,
        max_atom_count: int,
        tolerance: ArrayLike = 0.0,
        min_error_reduction: float = 0.0,
        worker_count: int = 1,
    ) -> SparseCode:
        """Select atoms for each signal greedily, until a stopping criterion holds.

        Parameters
        ----------
        signals : ndarray
            Shape (signals, samples).
        max_atom_count : int
            The maximum number of atoms per signal.
        tolerance : float or ndarray
            The squared residual at which a pursuit stops: a scalar, or one value per signal.
        min_error_reduction : float
            A pursuit also stops if the next atom reduces the squared residual by less than this multiple
            of `tolerance`.
        worker_count : int
            The number of threads.

        Returns
        -------
        SparseCode
            With `indices` and `values` of shape (signals, max_atom_count).
        """
        signals, sample_count = np.ascontiguousarray(signals, np.float32), self.atoms.shape[1]
        if signals.ndim != 2 or signals.shape[1] != sample_count:
            raise ValueError(f"signals must have shape (count, {sample_count}), not {signals.shape}")
        if max_atom_count < 1:
            raise ValueError(f"max_atom_count must be at least 1, not {max_atom_count}")
        signal_count = len(signals)
        tolerances = np.full(signal_count, tolerance, np.float32)
        code = SparseCode(
            np.zeros((signal_count, max_atom_count), np.int32),
            np.zeros((signal_count, max_atom_count), np.float32),
            np.empty(signal_count, np.int32),
        )

        def encode_chunk(start: int) -> None:
            chunk = slice(start, start + _SIGNALS_PER_TASK)
            run_pursuit(
                self._packed_atoms, signals[chunk], tolerances[chunk], min_error_reduction,
                code.indices[chunk], code.values[chunk], code.counts[chunk],
            )  # fmt: skip

        map_in_threads(encode_chunk, range(0, signal_count, _SIGNALS_PER_TASK), worker_count)
        return code

    def decode_signals(self, code: SparseCode) -> Float32Array:
        """Return the signals that `code` describes, of shape (signals, samples)."""
        signals = np.zeros((len(code.counts), self.atoms.shape[1]), np.float32)
        accumulate_atoms(self.atoms, *code, signals)
        return signals
