"""The Richardson-Lucy solver, with momentum."""

from lowlight.backends import RichardsonLucyWorkspace
from lowlight.core.types import Float32Array
from lowlight.deconvolution.problem import Problem
from lowlight.operators import LinearOperator

# The fraction of the last update that is applied again, as in Kim and Fessler's optimised gradient method.
# With their value of 1 the coarsest scales oscillate; 0.8 saves a quarter of the iterations at equal quality.
_OVERSHOOT = 0.8


def run_accelerated_update(
    workspace: RichardsonLucyWorkspace, k: int, compute_norms: bool = False, overshoot: float = _OVERSHOOT
) -> tuple[float, float]:
    """Run iteration `k`, from 1, with the extrapolation of `RichardsonLucySolver`; return its norms."""
    return workspace.run_update(k / (k + 3), overshoot * (k + 1) / (k + 3), compute_norms)


class RichardsonLucySolver:
    """Minimises the Poisson negative log-likelihood of a `Problem`, over u ≥ 0:

        Σ_observed [Hu − max(g, 0)·log(Hu + p)],    p = pedestal,  g = excess + p

    With M the mask of observed pixels and λ = `tv_weight`, iteration k = 1, 2, ... computes

        r  = max(g, 0) / (Hy + p)
        uₖ = y · (1 + Hᵀ[M·(r − 1)] / HᵀM) / (1 − λ·div(∇y/|∇y|))
        s  = k/(k + 3) · (uₖ − uₖ₋₁) + 0.8·(k + 1)/(k + 3) · (uₖ − y)        second term only if λ = 0
        y  = uₖ + s  where s > 0,  else  uₖ² / (uₖ − s)

    The extrapolated image y decreases by division, so it never becomes 0, which no multiplicative update
    could change.

    Parameters
    ----------
    problem : Problem
        With any `LinearOperator` as H.
    tv_weight : float
        λ, the dimensionless weight of total variation (Dey et al. 2006).
    """

    def __init__[OperatorT: LinearOperator](self, problem: Problem[OperatorT], tv_weight: float = 0.0):
        operator = problem.operator
        self._overshoot = 0.0 if tv_weight else _OVERSHOOT
        self._iteration_count = 0
        self._workspace = problem.tile.backend.create_richardson_lucy_workspace(
            operator,
            problem.compute_initial_image(),
            excess=problem.excess,
            pedestal=problem.pedestal,
            inverse_coverage=problem.inverse_coverage,
            tv_weight=tv_weight,
            tv_couples_planes=problem.tile.is_volume or operator.input_shape[0] > operator.output_shape[0],
        )

    @property
    def image(self) -> Float32Array:
        """The estimate u."""
        return self._workspace.image

    def run_iteration(self) -> float:
        """Update u and y, and return the NSDE."""
        self._iteration_count += 1
        squared_change, squared_norm = run_accelerated_update(
            self._workspace, self._iteration_count, True, self._overshoot
        )
        return float(squared_change / squared_norm)
