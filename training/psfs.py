"""Random pairs of PSFs for training: the one that blurs the scene, and the one that the solver is given."""

import numpy as np
from scenes import draw_log_uniform
from scipy import fft, ndimage

PLANE_SHAPE, VOLUME_SHAPE = (1, 63, 63), (29, 45, 45)
_PUPIL_SIDE = 128
# The fraction of pairs whose two PSFs differ.
_ERROR_PROBABILITY = 0.3


def compute_pupil_psf(cutoff, defocus, aberrations, obscuration=0.0):
    """Return the intensity at each `defocus` (waves) of a pupil of radius `cutoff` (cycles per pixel)."""
    frequencies = fft.fftfreq(_PUPIL_SIDE).astype(np.float32) / cutoff
    pupil = frequencies + 1j * frequencies[:, None]
    squared = np.minimum(np.abs(pupil) ** 2, 1.2)
    edge = np.clip((1 - np.abs(pupil)) * cutoff * _PUPIL_SIDE + 0.5, 0, 1) * (squared >= obscuration**2)
    spherical, astigmatism, coma = aberrations
    phase = (
        spherical * (squared**2 - squared) + (astigmatism * pupil**2 + coma * pupil * (squared - 2 / 3)).real
    )
    phase = phase + np.reshape(defocus, (-1, 1, 1)) * (0.8 * squared + 0.2 * squared**2)
    field = fft.ifft2((edge * np.exp(2j * np.pi * phase)).astype(np.complex64))
    return fft.fftshift(np.abs(field) ** 2, (1, 2))


def crop_centre(psf, shape):
    starts = [size // 2 - length // 2 for size, length in zip(psf.shape, shape, strict=True)]
    return psf[tuple(slice(start, start + length) for start, length in zip(starts, shape, strict=True))]


def draw_aberrations(rng, scale):
    return scale * np.array([2 * rng.normal(), *(0.35 * (rng.normal(size=2) + 1j * rng.normal(size=2)))])


def draw_plane_model(rng):
    """Return a function of (width factor, shape error) that renders one random PSF of a plane."""
    fwhm = draw_log_uniform(rng, 2, 7) if rng.random() < 0.75 else draw_log_uniform(rng, 1.2, 14)
    kind = rng.choice(["gaussian", "moffat", "pupil", "irregular"], p=[0.28, 0.3, 0.24, 0.18])
    y, x = (np.ogrid[: 2 * PLANE_SHAPE[1], : 2 * PLANE_SHAPE[2]][n] / 2 - 31.25 for n in range(2))
    rotated = (x + 1j * y) * np.exp(7j * rng.random())
    ratio, beta = np.exp(0.25 * rng.normal() * (rng.random() < 0.3)), draw_log_uniform(rng, 1.8, 5)
    halo_fraction, halo_width = (rng.random() < 0.2) * rng.uniform(0, 0.8), rng.uniform(2.5, 8)
    aberrations = draw_aberrations(rng, rng.choice([0, 0.1, 0.3]))
    defocus, obscuration = 0.25 * rng.normal() * (rng.random() < 0.3), rng.choice([0, 0, 0.35])
    aberration_error, beta_error, ratio_error = draw_aberrations(rng, 0.1), *rng.normal(size=2)
    side = int(rng.integers(3, 10))
    disc = np.hypot(*np.indices((side, side)) - (side - 1) / 2) <= side / 2
    support = (np.ones((side, side)), disc, rng.random((side, side)) < rng.uniform(0.25, 0.7))[
        rng.integers(3)
    ]
    support = np.pad(support + 1e-9, ((63 - side + 1) // 2, (63 - side) // 2))

    def render(width_factor, error):
        if kind == "irregular":
            return ndimage.gaussian_filter(support, 0.35 * error)[None]
        if kind == "pupil":
            cutoff = min(0.52 / (fwhm * width_factor), 0.48)
            psf = compute_pupil_psf(cutoff, defocus, aberrations + error * aberration_error, obscuration)
            return crop_centre(psf, PLANE_SHAPE)
        axis_ratio = ratio * np.exp(0.05 * error * ratio_error)
        squared = (rotated.real**2 * axis_ratio + rotated.imag**2 / axis_ratio) / (
            fwhm * width_factor / 2
        ) ** 2
        exponent = beta * np.exp(0.15 * error * beta_error)
        core = 0.5**squared if kind == "gaussian" else (1 + squared * (2 ** (1 / exponent) - 1)) ** -exponent
        halo = (1 + squared / halo_width**2) ** -3
        fraction = halo_fraction + 0.03 * error * abs(beta_error) * (kind == "gaussian")
        psf = (1 - fraction) * core / core.sum() + fraction * halo / halo.sum()
        return psf.reshape(1, 63, 2, 63, 2).sum((2, 4))

    return render


def draw_volume_model(rng):
    """Return a function of (width factor, shape error) that renders one random PSF of a volume."""
    fwhm = draw_log_uniform(rng, 1.6, 4.5) if rng.random() < 0.8 else draw_log_uniform(rng, 1.2, 11)
    axial_fwhm = np.clip(draw_log_uniform(rng, 1.4, 6) * (fwhm / 2.6) ** 0.4, 1.2, 9)
    kind = rng.choice(["widefield", "confocal", "gaussian"], p=[0.5, 0.36, 0.14])
    aberrations, aberration_error = (
        draw_aberrations(rng, rng.choice([0, 0, 0.12, 0.35])),
        draw_aberrations(rng, 0.2),
    )
    pinhole, sheet_width = rng.choice([0, 1]) * rng.uniform(0, 0.7), rng.choice([1e3] * 5 + [1.2])
    depths = np.arange(VOLUME_SHAPE[0]) - VOLUME_SHAPE[0] // 2
    radii = [rng.integers(9, 15), *[rng.integers(16, 23)] * 2]
    z, y, x = np.ogrid[tuple(slice(-(size // 2), size // 2 + 1) for size in VOLUME_SHAPE)]
    is_inside = (abs(z) <= radii[0]) & (abs(y) <= radii[1]) & (abs(x) <= radii[2])

    def render(width_factor, error):
        lateral, axial = fwhm * width_factor, axial_fwhm * width_factor ** (1 + error)
        if kind == "gaussian":
            return 0.5 ** (4 * ((z / axial) ** 2 + (y**2 + x**2) / lateral**2))
        narrowing = 1.35 if kind == "confocal" else 1
        cutoff = min(0.52 / (lateral * narrowing), 0.48)
        psf = compute_pupil_psf(
            cutoff, 0.89 * depths / (axial * narrowing), aberrations + error * aberration_error
        )
        psf = crop_centre(psf, VOLUME_SHAPE)
        if kind == "confocal":
            psf = psf * ndimage.gaussian_filter(psf, (0, pinhole * lateral, pinhole * lateral))
        return psf * is_inside * 0.5 ** (4 * (z / (axial * sheet_width)) ** 2)

    return render


def generate_psf_pair(seed, is_volume):
    """Return the true and the given PSF, each float32 with a sum of 1."""
    rng = np.random.default_rng(seed)
    render = (draw_volume_model if is_volume else draw_plane_model)(rng)
    given_psf = true_psf = render(1, 0)
    if rng.random() < _ERROR_PROBABILITY:
        # A given PSF that is too narrow only leaves the result wider; one that is too wide causes rings.
        true_psf = render(np.exp(rng.uniform(-0.13, 0.04)), rng.uniform(0, 1))
        if rng.random() < 0.3:  # the noise and the truncated wings of a measured PSF
            noise_level = given_psf.max() * draw_log_uniform(rng, 2e-5, 3e-3)
            noise = (
                noise_level
                * rng.standard_normal(given_psf.shape)
                * np.sqrt(1 + given_psf / (30 * noise_level))
            )
            given_psf = np.maximum(given_psf + noise, 0) * np.clip(given_psf / noise_level - 0.3, 0, 1)
    return tuple((psf / psf.sum()).astype(np.float32) for psf in (true_psf, given_psf))
