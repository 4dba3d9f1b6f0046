"""Writing of a job's outputs, computed locally or on a dask cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lowlight.cli.console import Console
lazy from lowlight.api.batch_jobs import insert_infix
lazy from lowlight.core.atomic_write import write_atomically
lazy from lowlight.core.dask_source import is_dask_array
lazy from lowlight.core.stack import Stack
lazy from lowlight.formats import write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CONNECT_TIMEOUT_SECONDS = 10


def save_image(console: Console, path: Path, stack: Stack, dtype: str | None, overwrite: bool) -> None:
    with console.track_progress("computing" if is_dask_array(stack.data) else "writing") as progress:
        write(path, stack, dtype, overwrite=overwrite, progress=progress)
    console.report_output("image", path)


def save_psfs(
    console: Console, path: Path, psfs: Sequence[Stack], overwrite: bool, kind: str = "psf"
) -> None:
    """Write one PSF to `path`, or one per channel to NAME.0.SUFFIX, NAME.1.SUFFIX and so on."""
    for channel, psf in enumerate(psfs):
        infix = f".{channel}" if len(psfs) > 1 else ""
        write(insert_infix(path, infix), psf, overwrite=overwrite)
        console.report_output(kind + infix, insert_infix(path, infix))


def save_figure(
    console: Console, path: Path, figure: Figure, overwrite: bool, software_tag: str = "Lowlight"
) -> None:
    with write_atomically(path, overwrite) as temporary_path:
        # Noise is incompressible, so a higher compression level only adds time.
        figure.savefig(
            temporary_path,
            format="png",
            metadata={"Software": software_tag},
            pil_kwargs={"compress_level": 1},
        )
    console.report_output("report", path)


@contextmanager
def use_scheduler(console: Console, address: str | None) -> Iterator[None]:
    """Run dask computations in the block on the scheduler at `address`; locally if it is None."""
    if address is None:
        yield
        return
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise ImportError(
            "--scheduler requires dask.distributed: pip install 'napari-lowlight[cluster]'"
        ) from None
    try:
        # A default client that fails to connect stays dask's default, and every later computation blocks.
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OSError(f"cannot connect to the dask scheduler at {address}: {error}") from None
    with client, dask.config.set(scheduler=client):
        thread_counts = client.nthreads()
        console.print_line(
            f"cluster {address}: {len(thread_counts)} workers, {sum(thread_counts.values())} threads"
        )
        if not thread_counts:
            console.print_warnings("The cluster has no workers; the computation starts when one connects.")
        yield
