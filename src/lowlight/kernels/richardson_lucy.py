"""The pointwise steps of a Richardson-Lucy update. `backends.RichardsonLucyWorkspace` gives the formula."""

import numpy as np

from lowlight.core.types import Float32Array
from lowlight.kernels.constants import MIN_INTENSITY
from lowlight.kernels.jit import compile_kernel

_MIN_INTENSITY = np.float32(MIN_INTENSITY)


@compile_kernel
def compute_tv_factors(
    image: Float32Array, weight: np.float32, couples_planes: bool, factors: Float32Array,
    z_start: int, z_stop: int,
) -> None:  # fmt: skip
    """Write 1/(1 − λ·div(∇u/|∇u|)) to ``factors[z_start:z_stop]``, for u = `image` and λ = `weight`.

    Each plane is treated as one flat array, so the last column is differenced with the first column of the
    next row. Both are in the margins of the grid.
    """
    depth, width, plane_size = len(image), image.shape[2], image.shape[1] * image.shape[2]
    # A gradient below this fraction of the intensity is damped, because the explicit step would overshoot.
    damping = weight * np.float32(6 if couples_planes else 4)
    # ∇u/|∇u|, offset by one column, one row and one plane, for the backward differences of the divergence.
    previous_x, previous_y = np.zeros(plane_size + 1, np.float32), np.zeros(plane_size + width, np.float32)
    normal_z, previous_z = np.zeros(plane_size, np.float32), np.zeros(plane_size, np.float32)
    for z in range(max(z_start - 1, 0), z_stop):
        normal_z, previous_z = previous_z, normal_z
        plane = image[z].reshape(plane_size)
        next_z = image[min(z + couples_planes, depth - 1)].reshape(plane_size)
        next_x, next_y, normal_x, normal_y = plane[1:], plane[width:], previous_x[1:], previous_y[width:]
        for i in range(plane_size - width):
            dx, dy, dz = next_x[i] - plane[i], next_y[i] - plane[i], next_z[i] - plane[i]
            scale = weight / (np.sqrt(dx * dx + dy * dy + dz * dz) + damping * plane[i])
            normal_x[i], normal_y[i], normal_z[i] = dx * scale, dy * scale, dz * scale
        if z >= z_start:
            factor = factors[z].reshape(plane_size)
            for i in range(plane_size):
                divergence = (
                    normal_x[i] - previous_x[i] + normal_y[i] - previous_y[i] + normal_z[i] - previous_z[i]
                )
                factor[i] = np.float32(1) / max(np.float32(1) - divergence, np.float32(0.5))


@compile_kernel
def compute_relative_residual(
    planes: Float32Array, z_start: int, top: int, left: int, excess: Float32Array, pedestal: Float32Array
) -> None:
    """Replace Hy in `planes` with r − 1 at the observed pixels, and with 0 elsewhere.

    `planes` corresponds to `excess` from plane `z_start`, and the image starts at row `top`, column `left`.
    """
    zero = np.float32(0)
    for z in range(z_start, z_start + len(planes)):
        for y in range(-top, planes.shape[1] - top):
            row, stop = planes[z - z_start, top + y], 0
            if 0 <= y < excess.shape[1]:
                image_row, observed, pedestal_row = row[left:], excess[z, y], pedestal[z % len(pedestal), y]
                for x in range(len(observed)):
                    predicted = max(image_row[x], zero)
                    residual = max((observed[x] - predicted) / (predicted + pedestal_row[x]), np.float32(-1))
                    image_row[x] = zero if np.isnan(observed[x]) else residual
                row[:left], stop = zero, left + len(observed)
            row[stop:] = zero


@compile_kernel
def update_estimate(
    planes: Float32Array, z_start: int, inverse_coverage: Float32Array, tv_factors: Float32Array,
    image: Float32Array, extrapolated: Float32Array, momentum: np.float32, overshoot: np.float32,
) -> tuple[float, float]:  # fmt: skip
    """Update u (`image`) and y (`extrapolated`), from plane `z_start`, with the back-projection in `planes`.

    `planes` is overwritten with the new y. Returns ‖Δu‖² and ‖u‖² over these planes.
    """
    change, energy = 0.0, 0.0
    for z in range(z_start, z_start + len(planes)):
        plane, normalisation = planes[z - z_start].ravel(), inverse_coverage[z].ravel()
        tv_factor, u, y = tv_factors[z % len(tv_factors)].ravel(), image[z].ravel(), extrapolated[z].ravel()
        plane_change, plane_energy = np.float32(0), np.float32(0)
        for i in range(len(plane)):
            updated = max(y[i] * (np.float32(1) + plane[i] * normalisation[i]) * tv_factor[i], _MIN_INTENSITY)
            step = updated - u[i]
            increment = momentum * step + overshoot * (updated - y[i])
            u[i] = updated
            plane[i] = y[i] = (
                updated + increment if increment > 0 else updated * updated / (updated - increment)
            )
            plane_change += step * step
            plane_energy += updated * updated
        change += float(plane_change)
        energy += float(plane_energy)
    return change, energy
