"""The command line.

To keep ``--help`` fast, NumPy and every module that imports it are imported on first use.
"""

import atexit
import gc
import io
import sys
from collections.abc import Sequence

import typer

from lowlight.cli.commands import demo, info, noise, psf, restore
from lowlight.cli.console import EXIT_USAGE, print_escaped
from lowlight.cli.parsing import register_commands
from lowlight.version import __version__

# Ten times Python's default, which defers the first full garbage collection until after the imports.
_FULL_COLLECTION_THRESHOLD = 100

# Rich help formatting is disabled: importing Rich takes longer than all other imports of --help together.
app = typer.Typer(add_completion=False, rich_markup_mode=None)
register_commands(
    app,
    {
        "denoise": restore.run_denoise,
        "deconvolve": restore.run_deconvolve,
        "estimate": noise.run_estimate,
        "calibrate": noise.run_calibrate,
        "simulate": noise.run_simulate,
        "psf": psf.run_psf,
        "info": info.run_info,
        "demo": demo.run_demo,
        "sample": demo.run_sample,
    },
)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _handle_global_options(
    context: typer.Context, version: bool = typer.Option(False, "--version", help="Show the version.")
) -> None:
    """Restore photon-limited microscopy and astronomy images, with no tuning."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"lowlight {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line.

    Parameters
    ----------
    arguments : sequence of str, optional
        The arguments after the program name; ``sys.argv[1:]`` by default.

    Returns
    -------
    int
        The exit status.
    """
    if arguments is None:
        # Imports dominate a short run, and their objects stay alive, so full collections free nothing.
        gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)
        atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a log file's encoding may lack µ or e⁻
            stream.reconfigure(errors="backslashreplace")
    try:
        command = typer.main.get_command(app)
        return int(command.main(arguments, "lowlight", standalone_mode=False, windows_expand_args=False) or 0)
    except typer.TyperException as error:  # only parsing raises it: Console handles a command's exceptions
        context = getattr(error, "ctx", None)
        command_path = context.command_path if context else "lowlight"
        print_escaped(f"error: {error.format_message().rstrip('.')}; see {command_path} --help", sys.stderr)
        return EXIT_USAGE
