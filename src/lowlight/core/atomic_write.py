"""Atomic output: data is written to a hidden temporary path beside the output, and renamed when complete."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from lowlight.core.paths import PathLike, is_zarr_directory, parse_path
from lowlight.core.zarr_ownership import find_foreign_entry

JOURNAL_NAME = ".finished"
"""A job directory that contains a file of this name is kept after a failure, so that the job can resume."""

_BACKUP_NAME = ".earlier"
_LOCK_NAME = "lock"


def write_files_atomically(files: Mapping[Path, bytes], overwrite: bool = True) -> None:
    """Write a set of small files. None is renamed until all are on disk, so a full disk keeps the old set.

    Parameters
    ----------
    files : mapping of Path to bytes
        The content of each output path.
    overwrite : bool
        Whether existing files may be replaced.
    """
    for path in files:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"the directory {path.parent} does not exist; create it first")
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a directory; give the name of a file")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; choose another name, or allow overwriting")
    temporary_paths = {path: path.with_name(f".{uuid4().hex}.partial") for path in files}
    try:
        for path, content in files.items():
            with temporary_paths[path].open("xb") as handle:
                handle.write(content)
                handle.flush()
                os.fsync(handle.fileno())
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def validate_output_path(
    path: Path, overwrite: bool, input_paths: Iterable[PathLike] = (), is_directory: bool = False
) -> None:
    """Raise if `path` cannot be written, or if writing it would destroy data.

    Parameters
    ----------
    path : Path
        The output path.
    overwrite : bool
        Whether an existing output may be replaced.
    input_paths : iterable of path
        Files and Zarr directories that must not be modified, whatever `overwrite` is.
    is_directory : bool
        Whether the output is a Zarr directory, which may replace an empty directory, or a Zarr that holds
        only what Lowlight wrote.

    Raises
    ------
    ValueError
        If `path` is, contains or is inside one of `input_paths`.
    OSError
        For every other reason.
    """
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the directory {path.parent} does not exist; create it first")
    validate_not_input(path, input_paths)
    exists = target.exists()
    if exists and not overwrite:
        raise FileExistsError(f"{path} already exists; choose another name, or ask to overwrite it")
    if target.is_dir() and not is_directory:
        raise IsADirectoryError(
            f"{path} is a directory, and is never replaced by a file; choose another name"
        )
    if target.is_dir() and (foreign_path := find_foreign_entry(target)):
        raise IsADirectoryError(
            f"{path} holds {foreign_path.relative_to(target)}, which Lowlight did not write, so it is never "
            "replaced; choose another name, or delete it first"
        )
    if exists and not target.is_dir() and not target.is_file():
        raise OSError(f"{path} is not a regular file; choose another name")
    for modified_path in (target.parent, target) if exists else (target.parent,):
        if not os.access(modified_path, os.W_OK):
            raise PermissionError(f"{modified_path} is read-only; choose another output path")


def validate_not_input(path: Path, input_paths: Iterable[PathLike]) -> None:
    """Raise `ValueError` if the output `path` is, contains or is inside one of `input_paths`."""
    target = path.resolve()
    for input_path in map(Path, input_paths):
        if _is_overlapping(target, input_path):
            raise ValueError(f"writing {path} would overwrite the input {input_path}; choose another name")


def _is_overlapping(target: Path, input_path: Path) -> bool:
    return (
        # `samefile` also detects hard links, and names that differ in case on a case-insensitive file system.
        (target.exists() and input_path.exists() and input_path.samefile(target))
        or (target.is_dir() and input_path.resolve().is_relative_to(target))
        or (is_zarr_directory(input_path) and target.is_relative_to(input_path.resolve()))
    )


@contextmanager
def write_atomically(
    path: PathLike, overwrite: bool = False, input_paths: Iterable[PathLike] = ()
) -> Iterator[Path]:
    """Provide a temporary path, which is renamed to `path` if the ``with`` block does not raise.

    Parameters
    ----------
    path : path
        The output file.
    overwrite : bool
        Whether an existing file may be replaced.
    input_paths : iterable of path
        Files that must not be replaced, whatever `overwrite` is.

    Yields
    ------
    Path
        The path to write to. It has the same file name as `path`.
    """
    output_path = parse_path(path)
    validate_output_path(output_path, overwrite, input_paths)
    with stage_output(output_path, overwrite, uuid4().hex) as temporary_path:
        yield temporary_path


@contextmanager
def stage_output(path: Path, overwrite: bool, job_id: str) -> Iterator[Path]:
    """Like `write_atomically`, for an already validated `path` and a job that may resume.

    Parameters
    ----------
    path : Path
        The output file or Zarr directory.
    overwrite : bool
        Whether an output that exists when the job ends may be replaced.
    job_id : str
        Names the job's directory. Partial output of an interrupted job with the same ID is kept, and that
        of any other job is deleted.

    Yields
    ------
    Path
        ``.NAME.partial/JOB_ID/NAME`` in the output directory.
    """
    target = path.resolve()
    staging_directory = target.with_name(f".{target.name}.partial")
    job_directory = staging_directory / job_id
    with _lock_staging_directory(staging_directory, path):
        for stale_directory in staging_directory.iterdir():
            if stale_directory.is_dir() and stale_directory != job_directory:
                _restore_backup(stale_directory, target)
                shutil.rmtree(stale_directory, ignore_errors=True)
        job_directory.mkdir(exist_ok=True)
        _restore_backup(job_directory, target)
        try:
            yield job_directory / target.name
            _commit_output(job_directory / target.name, target, overwrite)
        except BaseException as error:
            _restore_backup(job_directory, target)
            if (job_directory / JOURNAL_NAME).exists():
                error.add_note(
                    f"The same job will resume from {staging_directory}; delete that directory to discard it."
                )
            else:
                shutil.rmtree(job_directory, ignore_errors=True)
            if (
                isinstance(error, OSError)
                and error.errno
                and str(error.filename or job_directory).startswith(str(job_directory))
            ):
                error.filename = str(path)
            raise
        shutil.rmtree(job_directory, ignore_errors=True)


@contextmanager
def _lock_staging_directory(staging_directory: Path, path: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the operating system releases if the process is killed."""
    import locket

    staging_directory.mkdir(exist_ok=True)
    with ExitStack() as exit_stack:
        try:
            with suppress(OSError):  # some cluster file systems do not support locks
                exit_stack.enter_context(locket.lock_file(str(staging_directory / _LOCK_NAME), timeout=0))
        except locket.LockError:
            raise OSError(
                f"{path} is being written by another job; wait for it, or choose another name"
            ) from None
        try:
            yield
        finally:
            exit_stack.close()
            with suppress(OSError):
                if not any(entry.is_dir() for entry in staging_directory.iterdir()):
                    (staging_directory / _LOCK_NAME).unlink(missing_ok=True)
                    staging_directory.rmdir()


def _commit_output(temporary_path: Path, target: Path, overwrite: bool) -> None:
    if temporary_path.is_file():
        with temporary_path.open("r+b") as handle:  # a network drive may report a full disk only on fsync
            os.fsync(handle.fileno())
    if target.exists():  # it may have been created since the job started
        validate_output_path(target, overwrite, is_directory=temporary_path.is_dir())
        if temporary_path.is_dir() == target.is_dir():
            shutil.copymode(target, temporary_path)
        if temporary_path.is_dir():  # a rename cannot replace a non-empty directory
            target.rename(temporary_path.with_name(_BACKUP_NAME))
    temporary_path.replace(target)


def _restore_backup(job_directory: Path, target: Path) -> None:
    """Restore the previous Zarr if a job stopped between the two renames that replace it."""
    backup_path = job_directory / _BACKUP_NAME
    if backup_path.exists() and (job_directory / target.name).exists() and not target.exists():
        backup_path.rename(target)
