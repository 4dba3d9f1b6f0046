"""The options that ``denoise`` and ``deconvolve`` share."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from lowlight.cli.options import MaskOption
from lowlight.cli.parsing import declare_option, parse_switch
from lowlight.core.registry import DICTIONARY_METHODS
lazy from lowlight.api.batch_jobs import is_fits_path
lazy from lowlight.sparse.dictionary import Dictionary
lazy from lowlight.tiling.defect_settings import DEFECT_KINDS

_ERROR_EXTENSION = "ERR"


@dataclass(frozen=True)
class CorrectionOptions:
    correct_defects: Annotated[
        str,
        declare_option(
            "auto (the default), off, or a list out of hot-pixels, cosmic-rays, stripes, fixed-pattern and "
            "scan-offset. Each is corrected only where the data show it.",
            "KINDS",
            group="Corrections",
        ),
    ] = "auto"
    save_defects: Annotated[
        str | None,
        declare_option(
            "Save the map of corrected pixels; in a batch, into a directory/.", "FILE", group="Corrections"
        ),
    ] = None
    fill_missing: Annotated[
        str | None,
        declare_option(
            "Estimate missing pixels: on, off, or auto for those that the PSF ties to observed ones. "
            "By default off for denoise, and auto for deconvolve.",
            "on|off|auto",
            group="Corrections",
        ),
    ] = None
    mosaic: Annotated[
        str,
        declare_option(
            "Restore as a raw colour mosaic: auto (the default), on, off, or a pattern such as RGGB.",
            "PATTERN",
            group="Corrections",
        ),
    ] = "auto"

    def parse_defect_kinds(self) -> str | bool | list[str]:
        """Return the argument `correct_defects`."""
        text = self.correct_defects.strip().lower()
        kinds = re.split(r"[\s,]+", text.replace("-", "_"))
        if set(kinds) <= set(DEFECT_KINDS):
            return kinds
        listing = ", ".join(DEFECT_KINDS).replace("_", "-")
        return parse_switch(text, "correct_defects", f"a list out of {listing}") and "auto"

    def parse_fill_rule(self, default: bool | Literal["auto"]) -> bool | Literal["auto"]:
        """Return the argument `fill_missing`."""
        return default if self.fill_missing is None else parse_switch(self.fill_missing, "fill_missing")

    def parse_mosaic(self) -> str | bool:
        """Return the argument `mosaic`."""
        if re.fullmatch(r"[RGBCMYWEI]{4}|[RGB]{16}|[RGB]{36}", self.mosaic.upper()):
            return self.mosaic
        return parse_switch(self.mosaic, "mosaic", "a pattern such as RGGB")


@dataclass(frozen=True)
class RestorationOptions:
    strength: Annotated[float, declare_option("Above 1 is smoother, below 1 keeps more noise.", "NUMBER")] = (
        1.0
    )
    keep_flux: Annotated[
        float | None, declare_option("Preserve the flux in apertures of this radius, in pixels.", "RADIUS")
    ] = None
    std: Annotated[
        str | None,
        declare_option(
            "Save each pixel's expected error: to a file, in a batch into a directory/, or with ERR as an "
            "extension of a FITS output.",
            "FILE",
            "--std",
        ),
    ] = None
    report: Annotated[
        str | None, declare_option("Save a report as a PNG; in a batch, into a directory/.", "PNG")
    ] = None
    mask: MaskOption = None
    variance: Annotated[
        str | None,
        declare_option(
            "Per-pixel variances, errors or weights instead of a noise model: a file, or an extension of "
            "the input such as ERR or WHT.",
            "FILE",
        ),
    ] = None
    device: Annotated[str, declare_option("auto (the default), cpu, cuda, cuda:N or mps.", "NAME")] = "auto"
    memory: Annotated[str | None, declare_option("The memory budget for tiles, such as 2GB.", "SIZE")] = None
    set: Annotated[
        list[str] | None, declare_option("Set a parameter of the method. Repeatable.", "NAME=VALUE")
    ] = None
    dictionary: Annotated[
        list[Path] | None,
        declare_option("Use a saved dictionary instead of learning one. Repeat it for each channel.", "JSON"),
    ] = None
    save_dictionary: Annotated[
        str | None, declare_option("Save the learned dictionary; in a batch, into a directory/.", "JSON")
    ] = None

    def has_error_extension(self, output: str) -> bool:
        """Return whether ``--std`` names the ERR extension of `output`, or the file `output` itself."""
        if self.std is None:
            return False
        return self.std.upper() == _ERROR_EXTENSION or (self.std == output and is_fits_path(output))

    def build_method_settings(self, method_name: str) -> list[dict[str, object]]:
        """Return the settings of `method_name`: one dict, or one per ``--dictionary``."""
        if (self.dictionary or self.save_dictionary) and method_name not in DICTIONARY_METHODS:
            raise ValueError(
                f"--dictionary and --save-dictionary require a --method out of "
                f"{', '.join(DICTIONARY_METHODS)}, not {method_name}"
            )
        settings: dict[str, object] = {}
        for assignment in self.set or ():
            key, _, value = assignment.partition("=")
            try:
                settings[key.replace("-", "_")] = json.loads(value)
            except ValueError:
                raise ValueError(
                    f"--set must be NAME=NUMBER, such as weight=0.1, not {assignment!r}"
                ) from None
        settings["name"] = method_name
        if not self.dictionary:
            return [settings]
        return [settings | {"dictionary": Dictionary.load(path)} for path in self.dictionary]
