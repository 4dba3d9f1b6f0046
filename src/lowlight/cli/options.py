"""Arguments, options and option groups that several commands use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from lowlight.cli.parsing import declare_argument, declare_option
lazy from lowlight.api.batch_options import BatchOptions
lazy from lowlight.core.stack import Stack
lazy from lowlight.formats import read
lazy from lowlight.noise.model import NoiseModel, load_models

_OVERWRITE_HELP = "Overwrite existing files."

InputsArgument = Annotated[list[str], declare_argument("Files, directories or quoted patterns.", "INPUT...")]
OutputArgument = Annotated[
    str,
    declare_argument(
        "A file (.ome.tif, .tif, .ome.zarr, .fits, .fits.fz or .fits.gz), or a directory/ to process each "
        "input file separately.",
        "OUTPUT",
    ),
]
OverwriteOption = Annotated[bool, declare_option(_OVERWRITE_HELP, None, "--overwrite")]
MaskOption = Annotated[Path | None, declare_option("An image that is non-zero at missing pixels.", "FILE")]


@dataclass(frozen=True)
class ImageSelectionOptions:
    axes: Annotated[
        str | None,
        declare_option(
            "One letter per dimension, such as ZYX; overrides the file.", "LETTERS", group="Input"
        ),
    ] = None
    image: Annotated[
        str | None,
        declare_option("Take only this image of a multi-image file.", "INDEX|NAME", group="Input"),
    ] = None
    flags: Annotated[
        str | None,
        declare_option(
            "The bits of a FITS DQ or MASK extension that mark missing pixels: auto (the mission's), "
            "all, none, a list such as 4,256 or DO_NOT_USE,SATURATED, or ~64 for all but those.",
            "BITS",
            "--flags",
            group="Input",
        ),
    ] = None

    def read_stack(self, source: str, eager_pixel_limit: int = 0) -> Stack:
        """Read the selected image of `source`; lazily if it has more than `eager_pixel_limit` pixels."""
        stack = read(source, self.image, flags=self.flags, load=eager_pixel_limit)
        return BatchOptions(axes=self.axes).apply_axes(stack)


@dataclass(frozen=True)
class InputOptions(ImageSelectionOptions):
    stack: Annotated[
        bool, declare_option("Read each directory or pattern as one stack.", None, "--stack", group="Input")
    ] = False


@dataclass(frozen=True)
class OutputOptions:
    format: Annotated[
        str | None,
        declare_option("The suffix of a batch's outputs; by default each input's.", "SUFFIX", group="Output"),
    ] = None
    dtype: Annotated[
        str | None,
        declare_option(
            "The output data type, such as uint16; float32 by default. Values are rounded, never rescaled.",
            "TYPE",
            group="Output",
        ),
    ] = None
    overwrite: Annotated[bool, declare_option(_OVERWRITE_HELP, None, "--overwrite", group="Output")] = False
    skip_existing: Annotated[
        bool, declare_option("Skip inputs whose output exists.", None, "--skip-existing", group="Output")
    ] = False
    scheduler: Annotated[
        str | None, declare_option("Compute on the dask cluster at this address.", "ADDRESS", group="Output")
    ] = None

    def __post_init__(self) -> None:
        import numpy as np

        if self.overwrite and self.skip_existing:
            raise ValueError("--overwrite and --skip-existing are mutually exclusive")
        if self.dtype is not None and (
            self.dtype not in np.sctypeDict or np.dtype(self.dtype).kind not in "uif"
        ):
            raise ValueError(f"--dtype must be a type such as uint8, uint16 or float32, not {self.dtype!r}")


@dataclass(frozen=True)
class DetectorOptions:
    noise: Annotated[
        Path | None, declare_option("A noise model saved by estimate or calibrate.", "JSON", group="Detector")
    ] = None
    gain: Annotated[
        float | None, declare_option("The gain in e⁻/ADU, as on a data sheet.", "NUMBER", group="Detector")
    ] = None
    offset: Annotated[
        float | None, declare_option("The pixel value at zero signal, in ADU.", "NUMBER", group="Detector")
    ] = None
    read_noise: Annotated[
        float | None, declare_option("The read noise, in e⁻.", "NUMBER", group="Detector")
    ] = None
    em_gain: Annotated[
        float | None, declare_option("The multiplication gain of an EMCCD.", "NUMBER", group="Detector")
    ] = None
    saturation: Annotated[
        float | None, declare_option("The value at which pixels clip, in ADU.", "NUMBER", group="Detector")
    ] = None

    def build_noise_models(self) -> list[NoiseModel | None] | None:
        """Return one model, or one per channel; None if no detector option is set."""
        dependent_values = (self.offset, self.read_noise, self.em_gain, self.saturation)
        has_dependent_options = any(value is not None for value in dependent_values)
        dependent_flags = "--offset, --read-noise, --em-gain and --saturation"
        if self.noise is not None:
            if has_dependent_options or self.gain is not None:
                raise ValueError(f"--noise cannot be combined with any of --gain, {dependent_flags}")
            return list(load_models(self.noise))
        if self.gain is None:
            if has_dependent_options:
                raise ValueError(f"{dependent_flags} require --gain; pass it, or omit them all")
            return None
        em_gain = 1 if self.em_gain is None else self.em_gain
        return [
            NoiseModel.from_datasheet(
                self.gain, self.read_noise or 0, self.offset or 0, em_gain, self.saturation
            )
        ]
