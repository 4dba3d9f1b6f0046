"""The features that everything.py times.

Each feature's `create_callable(interface, inputs)` returns the function to time, or None if the feature is
not available through `interface`. Its `file_names` are the `InputFiles` that it reads.
"""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import peers
import tifffile
from input_files import MICROSCOPE

import lowlight as ll
from lowlight.core import registry
lazy from lowlight import formats
lazy from lowlight.api.deconvolve import plan_deconvolve
lazy from lowlight.api.denoise import plan_denoise
lazy from lowlight.api.quality import assess_quality

ALL_SIZES = ("small", "plane", "volume", "frames")


@dataclass
class OperationFeature:
    """An API function that has a CLI command and a widget of the same name."""

    function_name: str
    get_keywords: Callable
    get_flags: Callable
    input_name: str = "noisy.ome.tif"
    create_peer: Callable | None = None
    sizes: tuple = ALL_SIZES
    axes_overrides: dict = field(default_factory=dict)
    auxiliary_names: tuple = ()

    @property
    def file_names(self):
        return self.input_name, *self.auxiliary_names

    def create_callable(self, interface, inputs):
        if interface == "peer":
            return self.create_peer(inputs) if self.create_peer else None
        axes = self.axes_overrides.get(inputs.axes, inputs.axes)
        if interface == "cli":
            command = self.function_name.removesuffix("_noise")
            output_arguments = (
                [] if command == "estimate" else [inputs.get_path("out.ome.tif"), "--overwrite"]
            )
            arguments = [inputs.get_path(self.input_name), *output_arguments, *self.get_flags(inputs)]
            return partial(run_cli, command, *arguments, "--axes", axes)
        image, keywords = inputs.read_image(self.input_name), self.get_keywords(inputs) | {"axes": axes}
        # The function is looked up inside the timed call, so that the cold time includes its lazy import.
        if interface == "numpy":
            return lambda: getattr(ll, self.function_name)(image, **keywords)
        if interface == "dask":
            import dask

            lazy_image = create_lazy_image(image)
            return lambda: dask.compute(
                getattr(ll, self.function_name)(lazy_image, **keywords), traverse=False
            )
        return self.create_widget_callable(image, keywords)

    def create_widget_callable(self, image, keywords):
        """Return a function that does what the widget's Run button does, then computes each new layer."""
        from napari.components import ViewerModel

        from lowlight import plugin

        def run_operation():
            viewer = ViewerModel()
            layer = viewer.add_image(image, rgb=False)
            getattr(plugin, self.function_name)(viewer, layer, **keywords)
            for result in viewer.layers[1:]:
                np.asarray(result.data[0] if result.multiscale else result.data)

        return run_operation


@dataclass
class AnalysisFeature:
    """A function of an image and its `InputFiles` that returns no image, and perhaps its CLI command."""

    run_analysis: Callable
    get_arguments: Callable | None = None
    file_names: tuple = ("noisy.ome.tif",)
    sizes: tuple = ALL_SIZES

    def create_callable(self, interface, inputs):
        if interface == "cli" and self.get_arguments:
            return partial(run_cli, *self.get_arguments(inputs))
        if interface not in ("numpy", "dask"):
            return None
        image = inputs.read_image(self.file_names[0])
        return partial(self.run_analysis, image if interface == "numpy" else create_lazy_image(image), inputs)


@dataclass
class SeriesFeature:
    """Denoising every image of a multi-series OME-TIFF into another."""

    file_names: tuple = ("series.ome.tif",)
    sizes: tuple = ("plane", "volume", "frames")

    def create_callable(self, interface, inputs):
        input_path, output_path = inputs.get_path("series.ome.tif"), inputs.get_path("out.ome.tif")

        def denoise_series():
            stacks = formats.read_all(input_path, load=np.inf if interface == "numpy" else 0)
            formats.write_all(output_path, map(ll.denoise, stacks), count=len(stacks), overwrite=True)

        if interface == "cli":
            return partial(run_cli, "denoise", input_path, output_path, "--overwrite")
        return denoise_series if interface in ("numpy", "dask") else None


@dataclass
class FormatFeature:
    """Writing or reading one file format. The peer is the format's own library, on an in-memory array."""

    suffix: str
    is_write: bool
    file_names: tuple = ("noisy.ome.tif",)
    sizes: tuple = ALL_SIZES

    def create_callable(self, interface, inputs):
        path, image = inputs.get_path(f"copy{self.suffix}"), inputs.read_image("noisy.ome.tif")
        write_with_peer, read_with_peer = self.create_peer_callables(path, image)
        if self.is_write:
            if interface == "peer":
                return write_with_peer
            stacks = {
                "numpy": ll.Stack(image, inputs.axes),
                "dask": ll.read(inputs.get_path("noisy.ome.tif")),
            }
            return partial(ll.write, path, stacks[interface], overwrite=True) if interface in stacks else None
        if interface in ("dask", "peer"):
            ll.write(path, ll.Stack(image, inputs.axes), overwrite=True)
            return read_with_peer if interface == "peer" else lambda: ll.read(path).data.compute()
        return None

    def create_peer_callables(self, path, image):
        """Return the peer's write and read functions."""
        if self.suffix == ".fits":
            from astropy.io import fits

            write_file = partial(fits.writeto, path, image, overwrite=True)
            return write_file, partial(fits.getdata, path, memmap=False)
        if self.suffix == ".ome.zarr":
            import zarr

            write_file = partial(zarr.create_array, path, data=image, overwrite=True)
            return write_file, lambda: zarr.open(path / "0")[:]
        return partial(tifffile.imwrite, path, image), partial(tifffile.imread, path)


@dataclass
class PsfFeature:
    """Computing one PSF model."""

    model_name: str
    keywords: dict
    file_names: tuple = ()
    sizes: tuple = ("small",)

    def create_callable(self, interface, inputs):
        if interface == "cli":
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in self.keywords.items()]
            return partial(
                run_cli, "psf", self.model_name, inputs.get_path("model.ome.tif"), "--overwrite", *flags
            )
        return partial(getattr(ll.psf, self.model_name), **self.keywords) if interface == "numpy" else None


def create_lazy_image(image):
    import dask.array as da

    return da.from_array(image, (*[16] * (image.ndim - 2), 1024, 1024), name=False)


def run_cli(*arguments):
    command = [sys.executable, "-m", "lowlight", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)


def create_estimation_feature(method):
    is_paired = method in ("variance", "cumulant", "ml")

    def get_keywords(inputs):
        if not is_paired:
            return {"method": method}
        return {"method": method, "reference": inputs.read_image("reference.ome.tif")}

    def get_flags(inputs):
        return [
            "--method",
            method,
            *(["--reference", inputs.get_path("reference.ome.tif")] if is_paired else []),
        ]

    return OperationFeature(
        "estimate_noise",
        get_keywords,
        get_flags,
        sizes=("frames",) if method == "temporal" else ALL_SIZES,
        axes_overrides={"QYX": "TYX"} if method == "temporal" else {},
        auxiliary_names=("reference.ome.tif",) if is_paired else (),
    )


def convert_to_flags(keywords, inputs):
    """Return the CLI options that correspond to the `keywords` of `denoise` or `deconvolve`."""
    flags = []
    for name, value in keywords.items():
        option = f"--{name.replace('_', '-')}"
        flags += (
            ["--std", inputs.get_path("std.ome.tif")] if name == "return_std" else [option, value or "off"]
        )
    return flags


def create_denoising_feature(keywords, **fields):
    return OperationFeature("denoise", lambda inputs: keywords, partial(convert_to_flags, keywords), **fields)


def create_deconvolution_feature(keywords, psf_name="psf.tif", **fields):
    """Return a deconvolution with the PSF in the file `psf_name`, or with "auto" if that is None."""

    def read_psf(inputs):
        if psf_name == "psf-field.ome.tif":
            return ll.read(inputs.get_path(psf_name))
        return inputs.read_image(psf_name) if psf_name else "auto"

    return OperationFeature(
        "deconvolve",
        lambda inputs: keywords | {"psf": read_psf(inputs)},
        lambda inputs: [
            "--psf",
            inputs.get_path(psf_name) if psf_name else "auto",
            *convert_to_flags(keywords, inputs),
        ],
        auxiliary_names=(psf_name,) if psf_name else (),
        **fields,
    )


def restore_with_report(image, inputs):
    plan = plan_denoise(image, axes=inputs.axes)
    return assess_quality(plan, plan.compute().__getitem__)


def get_report_arguments(inputs):
    paths = map(inputs.get_path, ("noisy.ome.tif", "out.ome.tif"))
    return ["denoise", *paths, "--axes", inputs.axes, "--overwrite", "--json"]


def get_psf_estimation_arguments(inputs):
    paths = inputs.get_path("estimate.ome.tif"), "--from", inputs.get_path("beads.ome.tif")
    return ["psf", "auto", *paths, "--overwrite"]


DENOISING_PEERS = {"auto": peers.create_reference_bm3d_peer, "bm3d": peers.create_bm3dcpu_peer}

FEATURES = {
    "simulate": OperationFeature(
        "simulate",
        lambda inputs: {"noise": inputs.noise},
        lambda inputs: ["--noise", inputs.get_path("noise.json")],
        input_name="clean.ome.tif",
        auxiliary_names=("noise.json",),
        create_peer=peers.create_numpy_simulation_peer,
    ),
    **{
        f"estimate {method}": create_estimation_feature(method)
        for method in registry.ESTIMATORS
        if method not in ("auto", "cnn")
    },
    **{
        f"denoise {method}": create_denoising_feature(
            {"method": method}, create_peer=DENOISING_PEERS.get(method)
        )
        for method in registry.DENOISERS
    },
    "denoise movie": create_denoising_feature({}, sizes=("movie",)),
    "denoise return_std": create_denoising_feature({"return_std": True}, sizes=(*ALL_SIZES, "movie")),
    "denoise defects": create_denoising_feature({}, input_name="defects.ome.tif"),
    "denoise defects off": create_denoising_feature({"correct_defects": False}, input_name="defects.ome.tif"),
    "denoise series": SeriesFeature(),
    "denoise with report": AnalysisFeature(restore_with_report, get_report_arguments),
    **{
        f"deconvolve {method}": create_deconvolution_feature({"method": method})
        for method in registry.DECONVOLVERS
    },
    "deconvolve richardson_lucy": create_deconvolution_feature(
        {
            "method": "richardson_lucy",
            "iterations": peers.RICHARDSON_LUCY_ITERATION_COUNT,
            "refine_psf": False,
        },
        create_peer=peers.create_deconwolf_peer,
    ),
    "deconvolve return_std": create_deconvolution_feature({"return_std": True}),
    "deconvolve target_fwhm": create_deconvolution_feature({"target_fwhm": 2.5}),
    "deconvolve estimated psf": create_deconvolution_feature({}, None, input_name="beads.ome.tif"),
    "deconvolve refined psf": create_deconvolution_feature({}, "wide-psf.tif", input_name="beads.ome.tif"),
    "deconvolve varying psf": create_deconvolution_feature({}, "psf-field.ome.tif"),
    "deconvolve far haze": create_deconvolution_feature({}, "widefield-psf.tif", sizes=("volume",)),
    "detect defects": AnalysisFeature(
        lambda image, inputs: np.asarray(ll.detect_defects(image, inputs.axes).map),
        file_names=("defects.ome.tif",),
    ),
    "quality denoise": AnalysisFeature(
        lambda image, inputs: assess_quality(plan_denoise(image, axes=inputs.axes)),
        sizes=(*ALL_SIZES, "movie"),
    ),
    "quality deconvolve": AnalysisFeature(
        lambda image, inputs: assess_quality(plan_deconvolve(image, inputs.create_psf(), axes=inputs.axes))
    ),
    "psf estimate": AnalysisFeature(
        lambda image, inputs: ll.psf.estimate(image, axes=inputs.axes),
        get_psf_estimation_arguments,
        ("beads.ome.tif",),
    ),
    "psf estimate blind": AnalysisFeature(lambda image, inputs: ll.psf.estimate(image, axes=inputs.axes)),
    "psf gaussian": PsfFeature("gaussian", {"sigma": 2}),
    "psf moffat": PsfFeature("moffat", {"fwhm": 4}),
    "psf airy": PsfFeature("airy", {"radius": 4}),
    "psf widefield": PsfFeature("widefield", MICROSCOPE),
    "psf confocal": PsfFeature("confocal", MICROSCOPE | {"excitation": 0.488}),
    **{
        f"{'write' if is_write else 'read'} {suffix}": FormatFeature(suffix, is_write)
        for is_write in (True, False)
        for suffix in (".ome.tif", ".tif", ".ome.zarr", ".fits")
    },
}
