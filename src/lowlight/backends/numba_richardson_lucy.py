"""The Richardson-Lucy update on the CPU."""

import numpy as np

from lowlight.backends.base import LinearOperator
from lowlight.core.parallel import map_in_threads
from lowlight.core.types import Float32Array
from lowlight.kernels.fft_convolution import FFTConvolution, SpectrumBuffer
from lowlight.kernels.richardson_lucy import compute_relative_residual, compute_tv_factors, update_estimate


class NumbaRichardsonLucyWorkspace:
    """Implements `RichardsonLucyWorkspace`; see `Backend.create_richardson_lucy_workspace`.

    With an `FFTConvolution`, each batch of planes is inverse-transformed, updated and transformed again while
    it is in the CPU cache, so neither Hy nor the back-projection is stored as a whole array.
    """

    def __init__(
        self, operator: LinearOperator, image: Float32Array, *, excess: Float32Array, pedestal: Float32Array,
        inverse_coverage: Float32Array, tv_weight: float = 0.0, tv_couples_planes: bool = False,
    ):  # fmt: skip
        self.image = np.ascontiguousarray(image)
        self._operator, self._extrapolated = operator, self.image.copy()
        self._excess, self._pedestal, self._inverse_coverage = excess, pedestal, inverse_coverage
        self._tv_weight, self._tv_couples_planes = np.float32(tv_weight), tv_couples_planes
        self._tv_factors = np.ones(image.shape if tv_weight else (1, *image.shape[1:]), np.float32)
        # Between updates, this holds the spectra of the extrapolated estimate.
        self._spectra = SpectrumBuffer(operator, image) if isinstance(operator, FFTConvolution) else None

    def run_update(
        self, momentum: float, overshoot: float, compute_norms: bool = True
    ) -> tuple[float, float]:
        if self._tv_weight:
            self._update_tv_factors()

        def update_planes(z: int, planes: Float32Array) -> tuple[float, float]:
            return update_estimate(
                planes, z, self._inverse_coverage, self._tv_factors, self.image, self._extrapolated,
                np.float32(momentum), np.float32(overshoot),
            )  # fmt: skip

        if self._spectra is None:
            # The kernels overwrite their input, and an operator may return its argument or a view of it.
            residual = np.array(self._operator.apply_forward(self._extrapolated), np.float32, order="C")
            compute_relative_residual(residual, 0, 0, 0, self._excess, self._pedestal)
            return update_planes(0, np.ascontiguousarray(self._operator.apply_adjoint(residual), np.float32))

        top, left = (window.start for window in self._operator.observed_window[1:])
        self._spectra.apply_forward(
            lambda z, planes: compute_relative_residual(planes, z, top, left, self._excess, self._pedestal)
        )
        change, energy = np.sum(self._spectra.apply_adjoint(update_planes), axis=0)
        return float(change), float(energy)

    def _update_tv_factors(self) -> None:
        depth = len(self.image)
        thread_count = min(self._operator.worker_count, depth)

        def compute_partition(n: int) -> None:
            z_start, z_stop = n * depth // thread_count, (n + 1) * depth // thread_count
            compute_tv_factors(
                self._extrapolated,
                self._tv_weight,
                self._tv_couples_planes,
                self._tv_factors,
                z_start,
                z_stop,
            )

        map_in_threads(compute_partition, range(thread_count), thread_count)
