"""Write the files that `test_stored_files.py` opens, with the Lowlight that is on the import path.

    PYTHONPATH=RELEASE/src python tests/compatibility/generate_fixtures.py tests/compatibility/fixtures/NAME

Run it with a released version, into a new directory. Never regenerate existing fixtures: they represent the
files that users already have. ``fixtures/5cab969`` was written by that commit.
"""

import sys
from pathlib import Path

import numpy as np

import lowlight as ll
from lowlight.noise.model import PixelMaps

PLANE_SHAPE = (20, 24)
SUFFIXES = (".ome.tif", ".tif", ".ome.zarr", ".fits")


def write_fixtures(output_directory: Path) -> None:
    output_directory.mkdir(parents=True)
    rng = np.random.default_rng(0)

    model = ll.NoiseModel(gain=2, offset=100, read_noise=3, saturation=4095)
    model.save(output_directory / "noise.json")
    ll.NoiseModel(2, 100, 3, ll.Correlation(0.5, 0.75, 0.25)).save(output_directory / "noise_correlated.json")
    ramp = np.linspace(0, 1, np.prod(PLANE_SHAPE)).reshape(PLANE_SHAPE)
    maps = PixelMaps(gain=1.9 + 0.2 * ramp, offset=99 + 2 * ramp, read_noise=2.5 + ramp, hot=ramp == 1)
    ll.NoiseModel(2, 100, 3, maps=maps).save(output_directory / "noise_with_maps.json")
    # Every record embeds its dictionary, and a learned one takes 22 kB, so this has only 16 DCT atoms.
    dictionary = ll.Dictionary(ll.Dictionary.dct().atoms.reshape(16, 16, 8, 8)[:8:2, :8:2].reshape(-1, 8, 8))
    dictionary.save(output_directory / "dictionary.json")

    y, x = np.indices(PLANE_SHAPE)
    photons = 10 + 80 * np.exp(-((y - 8) ** 2 + (x - 7) ** 2) / 12) + 30 * (x > 15)
    pixels = np.rint(2 * rng.poisson(photons) + rng.normal(100, 3, PLANE_SHAPE)).astype(np.uint16)
    psf = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]).astype(np.float32)
    metadata = {"channel_names": ["GFP"], "optics": {"na": 1.4, "emission": [0.52]}}
    stack = ll.Stack(pixels, "YX", (0.13, 0.065), ("um", "um"), metadata)

    denoised = ll.denoise(stack, model, method="bm3d", strength=1.25)
    deconvolved = ll.deconvolve(stack, psf, model, method="richardson_lucy")
    results = {f"denoise_bm3d{suffix}": denoised for suffix in SUFFIXES}
    results |= {f"deconvolve_richardson_lucy{suffix}": deconvolved for suffix in SUFFIXES}
    results |= {
        "denoise_ksvd.tif": ll.denoise(stack, model, method={"name": "ksvd", "dictionary": dictionary}),
        "denoise_auto.tif": ll.denoise(stack, model),
        "deconvolve_framelet.tif": ll.deconvolve(stack, psf, model, method="framelet"),
        "deconvolve_tv_dictionary.tif": ll.deconvolve(
            stack, psf, model, method={"name": "tv_dictionary", "dictionary": dictionary}
        ),
        "deconvolve_auto.tif": ll.deconvolve(stack, psf, model),
    }
    for name, result in results.items():
        ll.write(output_directory / name, result)
    # The expected pixels are also stored as arrays, so that the test does not depend on a reader for them.
    expected = {name.partition(".")[0]: result.data for name, result in results.items()}
    np.savez_compressed(output_directory / "arrays.npz", input=pixels, psf=psf, **expected)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
