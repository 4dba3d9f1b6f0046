"""The synthetic inputs of everything.py, stored as files so that generating them is not timed."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import tifffile

import lowlight as ll

CAMERA = {"gain": 2.0, "offset": 100.0, "read_noise": 3.0}
MICROSCOPE = {"na": 1.4, "emission": 0.52, "pixel_size": 0.065, "z_step": 0.2, "immersion_index": 1.515}
SERIES_COUNT = 4


@dataclass
class InputFiles:
    """The files for one shape. `write_files` generates them, and a measured process only reads them."""

    axes: str
    shape: tuple
    directory: Path

    @cached_property
    def noise(self):
        return ll.NoiseModel(**CAMERA)

    @property
    def psf_sigmas(self):
        return np.array((1.0, 1.5, 1.5) if "Z" in self.axes else (1.5, 1.5))

    def get_path(self, name):
        return self.directory / f"{self.axes}-{'x'.join(map(str, self.shape))}-{name}"

    def read_image(self, name):
        return tifffile.imread(self.get_path(name))

    def write_files(self, names):
        """Write those of `names` that do not exist yet."""
        generators = {
            "clean.ome.tif": self.create_scene,
            "reference.ome.tif": lambda: CAMERA["gain"] * self.create_scene() + CAMERA["offset"],
            "noisy.ome.tif": lambda: self.simulate_image(self.create_scene()),
            "beads.ome.tif": lambda: self.simulate_image(self.create_scene(has_beads=True)),
            "defects.ome.tif": self.create_defective_image,
        }
        writers = {
            "psf.tif": lambda path: write_psf(path, self.create_psf()),
            "wide-psf.tif": lambda path: write_psf(path, self.create_psf(1.4)),
            "widefield-psf.tif": lambda path: write_psf(path, ll.psf.widefield(**MICROSCOPE)),
            "psf-field.ome.tif": lambda path: ll.write(path, self.create_psf_field().to_stack()),
            "series.ome.tif": self.write_series,
            "noise.json": self.noise.save,
        }
        for name in names:
            if (path := self.get_path(name)).exists():
                continue
            if name in generators:
                ll.write(path, ll.Stack(generators[name](), self.axes))
            else:
                writers[name](path)

    def create_scene(self, has_beads=False):
        """Return photons: a texture with faint spots, or sparse bright beads. A movie's spots vary."""
        from scipy import ndimage

        rng, periods = np.random.default_rng(7), [min(size, 256) for size in self.shape]
        density, flux = (0.0005 / 20 ** ("Z" in self.axes), 20_000.0) if has_beads else (0.002, 400.0)
        varying_shape = periods[1:] if self.axes[0] == "T" else periods
        texture = ndimage.gaussian_filter(rng.standard_normal(varying_shape), 4, mode="wrap")
        spots = ndimage.gaussian_filter(
            flux * (rng.random(varying_shape) < density),
            self.psf_sigmas,
            mode="wrap",
            axes=range(-len(self.psf_sigmas), 0),
        )
        if self.axes[0] == "T":
            phases = rng.uniform(0, 2 * np.pi, periods[-1]).repeat(16)[: periods[-1]]
            spots = spots * (1 + np.sin(np.arange(periods[0])[:, None, None] * np.pi / 32 + phases))
        pattern = 3 + (not has_beads) * 20 * np.maximum(texture / texture.std(), 0) + spots
        padding = [(0, size - period) for size, period in zip(self.shape, periods, strict=True)]
        return np.pad(pattern.astype(np.float32), padding, "wrap")

    def simulate_image(self, photons):
        return ll.simulate(photons, self.noise, axes=self.axes, quantise=True).clip(0).astype(np.uint16)

    def create_defective_image(self):
        """Return the noisy image with hot pixels at fixed positions, cosmic rays and row offsets."""
        rng, image = np.random.default_rng(8), self.simulate_image(self.create_scene())
        image[..., rng.random(self.shape[-2:]) < 0.001] += 800
        image.flat[rng.integers(0, image.size, image.size // 20_000 + 1)] += 3000
        return image + rng.integers(0, 12, (*self.shape[:-1], 1), np.uint16)

    def create_psf(self, width_factor=1.0, shape=None):
        sigmas = width_factor * self.psf_sigmas
        return ll.psf.gaussian(tuple(sigmas) if len(sigmas) > 2 else sigmas[0], shape=shape)

    def create_psf_field(self):
        """Return a PSF with 3 × 3 nodes, which is 40 % wider in the corners than at the centre."""
        shape, offsets = self.create_psf(1.4).shape, (-1, 0, 1)
        kernels = np.array(
            [[self.create_psf(1 + 0.2 * (y * y + x * x), shape) for x in offsets] for y in offsets]
        )
        positions = [np.linspace(0, size - 1, 3) for size in self.shape[-2:]]
        if "Z" in self.axes:
            return ll.psf.PSFField(kernels[None], [[0], *positions])
        return ll.psf.PSFField(kernels, positions)

    def write_series(self, path):
        """Write a multi-series OME-TIFF whose images together have the pixels of one input."""
        from lowlight import formats

        parts = np.array_split(
            self.simulate_image(self.create_scene()), SERIES_COUNT, -2 if "Z" in self.axes else 0
        )
        formats.write_all(path, [ll.Stack(part, self.axes) for part in parts])


def write_psf(path, psf):
    tifffile.imwrite(path, np.asarray(psf), photometric="minisblack")
