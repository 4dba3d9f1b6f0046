"""The ``demo`` and ``sample`` commands, which use the built-in samples."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from lowlight.cli.console import Console
from lowlight.cli.options import OverwriteOption
from lowlight.cli.outputs import save_figure, save_image
from lowlight.cli.parsing import declare_argument, declare_option
from lowlight.cli.summaries import print_image_summary, print_plan_summary
lazy from lowlight import samples
lazy from lowlight.api.batch_jobs import IMAGE_OUTPUT, Job
lazy from lowlight.api.deconvolve import plan_deconvolve
lazy from lowlight.api.denoise import plan_denoise
lazy from lowlight.core.stack import Stack
lazy from lowlight.figures import compute_display_range, create_comparison_figure

_DEMO_NAMES = ("cells", "volume", "stars")
_PSF_NAMES = ("volume_psf", "stars_psf")
_SAMPLE_NAMES = (*_DEMO_NAMES, "movie", *_PSF_NAMES)
_DEFAULT_PNG_PATH = Path("lowlight-demo.png")
# Stored in the PNG's text chunk, so that a later demo overwrites its own output but not a user's file.
_SOFTWARE_TAG = "Lowlight demo"


def run_demo(
    name: Annotated[
        str, declare_argument("cells (denoised; the default), volume or stars (deconvolved).", "[SAMPLE]")
    ] = "cells",
    *,
    png: Annotated[
        Path | None, declare_option("Save the comparison to this file instead of opening napari.", "PNG")
    ] = None,
    overwrite: OverwriteOption = False,
    console: Console,
) -> None:
    """Restore a built-in sample and show it.

    It opens in napari. With no display, the input and the result are saved to lowlight-demo.png.
    """
    _validate_sample_name(name, _DEMO_NAMES)
    if png and png.suffix.lower() != ".png":
        raise ValueError(f"--png must end in .png: got {png}")
    with console.track_input(name):
        if png is None and (display_error := _get_display_error()):
            console.print_warnings(f"{display_error}, so the result is saved to {_DEFAULT_PNG_PATH}.")
            png = _DEFAULT_PNG_PATH
        if png:
            overwrite = overwrite or _is_demo_output(png)
            Job(name, {"report": png}).prepare_outputs(overwrite)
        before: Stack = getattr(samples, name)()
        print_image_summary(console, before)
        with console.track_progress("tuning") as progress:
            plan = (
                plan_denoise(before, progress=progress)
                if name == "cells"
                else plan_deconvolve(before, getattr(samples, f"{name}_psf")(), progress=progress)
            )
        print_plan_summary(console, plan)
        with console.track_progress("computing") as progress:
            after = plan.get_result(progress)
        assert isinstance(after, Stack)
        if png:
            plane_index = tuple(size // 2 for size in before.data.shape[:-2])
            title = f"{plan.operation} {name}, with no parameters"
            figure = create_comparison_figure(before.data[plane_index], after.data[plane_index], title)
            save_figure(console, png, figure, overwrite, _SOFTWARE_TAG)
        else:
            _show_in_napari(name, before, after)


def _validate_sample_name(name: str, valid_names: tuple[str, ...]) -> None:
    if name not in valid_names:
        raise ValueError(f"SAMPLE must be one of {', '.join(valid_names)}, not {name!r}")


def _is_demo_output(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"Software\0{_SOFTWARE_TAG}".encode() in file.read(256)


def _get_display_error() -> str | None:
    """Return the reason why napari cannot open a window; None if it can."""
    has_display = sys.platform in ("darwin", "win32") or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    if not has_display or os.getenv("QT_QPA_PLATFORM") == "offscreen":
        return "There is no display"
    # Qt aborts the process if it cannot connect to the display, so test the connection in a subprocess.
    command = [sys.executable, "-P", "-c", "from qtpy.QtWidgets import QApplication; QApplication([])"]
    if subprocess.run(command, capture_output=True, check=False).returncode:
        return "Qt cannot open a window (it requires a display, and pip install 'napari-lowlight[gui]')"
    return None


def _show_in_napari(name: str, before: Stack, after: Stack) -> None:
    import napari

    viewer = napari.Viewer(title="Lowlight demo")
    contrast_limits = compute_display_range(after.data)
    for stack, layer_name in ((before, name), (after, f"{name} restored")):
        viewer.add_image(
            stack.data, name=layer_name, colormap="magma", gamma=0.7, contrast_limits=contrast_limits,
            scale=before.scale, units=before.units, axis_labels=tuple(before.axes),
        )  # fmt: skip
    viewer.canvas.grid.enabled = True
    viewer.reset_view()
    napari.run()


def run_sample(
    name: Annotated[str, declare_argument(f"{', '.join(_SAMPLE_NAMES)}.", "SAMPLE")],
    output: Annotated[Path, declare_argument("A .ome.tif, .tif, .ome.zarr or .fits file.", "OUTPUT")],
    *,
    clean: Annotated[
        bool, declare_option("Write the ground truth, without noise or blur.", None, "--clean")
    ] = False,
    frames: Annotated[int, declare_option("The movie's frame count; 64 by default.", "COUNT")] = 64,
    overwrite: OverwriteOption = False,
    console: Console,
) -> None:
    """Write a built-in sample to a file, as input for other commands."""
    _validate_sample_name(name, _SAMPLE_NAMES)
    with console.track_input(name):
        Job(name, {IMAGE_OUTPUT: output}).prepare_outputs(overwrite)
        keywords = (
            {} if name in _PSF_NAMES else {"clean": clean} | ({"frames": frames} if name == "movie" else {})
        )
        save_image(console, output, getattr(samples, name)(**keywords), None, overwrite)
