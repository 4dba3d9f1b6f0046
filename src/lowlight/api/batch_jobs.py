"""The jobs of a batch, with their output paths. Path conflicts raise before any job runs.

The output selects the mode. An output file accepts one input, and a directory or pattern is then read as one
stack. An output directory accepts any number of inputs, and each file is then a separate job.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lowlight.api.batch_inputs import find_inputs, list_source_files
from lowlight.core.atomic_write import validate_output_path
from lowlight.core.paths import PathLike, parse_path
from lowlight.formats import WRITE_SUFFIXES, get_image_suffix, is_url, list_input_files, validate_image_output
from lowlight.formats.registry import FORMATS

IMAGE_OUTPUT, STD_OUTPUT, DEFECT_OUTPUT, PSF_OUTPUT, REPORT_OUTPUT = (
    "image", "std", "save_defects", "save_psf", "report",
)  # fmt: skip
# In an output directory: what is inserted before the format's suffix, and the whole suffix of other files.
_IMAGE_INFIXES = {IMAGE_OUTPUT: "", STD_OUTPUT: ".std", DEFECT_OUTPUT: ".defects", PSF_OUTPUT: ".psf"}
_AUXILIARY_SUFFIXES = {REPORT_OUTPUT: ".png", "save": ".json", "save_dictionary": ".dictionary.json"}
_FITS_SUFFIXES = next(image_format.suffixes for image_format in FORMATS if image_format.name == "FITS")


@dataclass(frozen=True)
class Job:
    """One file, or one stack of files, with its outputs."""

    source: str
    outputs: dict[str, Path]
    """The output paths by kind: `IMAGE_OUTPUT`, or the name of the option that requests the output."""
    directories: tuple[Path, ...] = ()
    """The directories that are created for the outputs."""

    def prepare_outputs(self, overwrite: bool, input_paths: Iterable[PathLike] = ()) -> None:
        """Create the directories, and raise the path errors that writing would raise, before any work."""
        for directory in self.directories:
            directory.mkdir(parents=True, exist_ok=True)
        for kind, path in self.outputs.items():
            if kind in _IMAGE_INFIXES:
                validate_image_output(path, overwrite, input_paths)
            else:
                validate_output_path(path, overwrite, input_paths)

    def get_image_output(self, kind: str, image_index: int, image_count: int) -> Path:
        """Return the path of an output that each image has to itself: NAME.image2.png for the third."""
        return insert_infix(self.outputs[kind], f".image{image_index}" if image_count > 1 else "")


class FileSetTracker:
    """Recognises the jobs that need no work. Reading any file of a multi-file image reads all of it."""

    def __init__(self) -> None:
        self._sources_by_file: dict[Path, str] = {}

    def find_skip_reason(self, job: Job, required_kinds: Collection[str] = ()) -> str | None:
        """Return why `job` is skipped: an earlier set includes its file, or its `required_kinds` exist."""
        path = None if is_url(job.source) else parse_path(job.source).resolve()
        if path and path in self._sources_by_file:
            return f"part of {self._sources_by_file[path]}"
        required_paths = [path for kind, path in job.outputs.items() if kind in required_kinds]
        if required_paths and all(path.exists() for path in required_paths):
            self.register_files(job)
            return f"{required_paths[0]} exists"
        return None

    def register_files(self, job: Job, paths: Iterable[PathLike] | None = None) -> None:
        """Record `paths` as the set of `job`; by default the files that its headers list."""
        if is_url(job.source) or not parse_path(job.source).is_file() or is_fits_path(job.source):
            return
        with suppress(OSError, ValueError):  # a damaged file has no known set
            paths = list_input_files(job.source) if paths is None else paths
            self._sources_by_file |= {Path(path).resolve(): job.source for path in paths}


def is_fits_path(path: PathLike) -> bool:
    """Return whether the suffix of `path` is one of FITS, compressed or not."""
    return get_image_suffix(path) in _FITS_SUFFIXES


def insert_infix(path: Path, infix: str) -> Path:
    """Return `path` with `infix` before its suffix, which may have several parts, as .ome.tif has."""
    stem_length = len(path.name) - len(get_image_suffix(path) or path.suffix)
    return path.with_name(path.name[:stem_length] + infix + path.name[stem_length:])


def is_output_directory(output: str) -> bool:
    """Return whether `output` names a directory for results. A Zarr store counts as a file."""
    is_directory = output.endswith(("/", os.sep)) or parse_path(output).is_dir()
    return is_directory and not get_image_suffix(output).endswith(".zarr")


def plan_batch(
    inputs: Sequence[str],
    outputs: Mapping[str, str | None],
    *,
    is_stacked: bool = False,
    image_suffix: str | None = None,
    auxiliary_inputs: Iterable[str | Path | None] = (),
) -> list[Job]:
    """Return one job per input file. Nothing is created or read.

    Parameters
    ----------
    inputs : sequence of str
        Files, directories, glob patterns and URLs. An output directory mirrors their subdirectories.
    outputs : mapping
        The file or directory for each kind of output; None if it is not requested.
    is_stacked : bool
        Whether each directory or pattern is one stack, as it always is if the image output is a file.
    image_suffix : str, optional
        The format of the images in an output directory; by default that of each input.
    auxiliary_inputs : iterable
        Other files that the jobs read, which no output may overwrite. None is ignored.

    Raises
    ------
    ValueError
        If an output would overwrite an input or another output.
    """
    requested = {kind: output for kind, output in outputs.items() if output is not None}
    paths = {kind: parse_path(output) for kind, output in requested.items()}
    directories = {kind: paths[kind] for kind, output in requested.items() if is_output_directory(output)}
    has_image_file = IMAGE_OUTPUT in requested and IMAGE_OUTPUT not in directories
    sources = find_inputs(inputs, is_stacked or has_image_file, directories.values())
    for kind, output in requested.items():
        if kind not in directories:
            _validate_output_file(kind, output, len(sources), IMAGE_OUTPUT in requested)
    if image_suffix is not None:
        image_suffix = f".{image_suffix.lstrip('.').lower()}"
        if image_suffix not in WRITE_SUFFIXES:
            raise ValueError(f"--format must be one of {', '.join(WRITE_SUFFIXES)}, not {image_suffix}")
        if IMAGE_OUTPUT not in directories:
            raise ValueError("--format requires OUTPUT to be a directory; a file's suffix selects its format")

    def create_job(source: str, subdirectory: Path) -> Job:
        job_paths = dict(paths)
        for kind, directory in directories.items():
            suffix = _AUXILIARY_SUFFIXES.get(kind) or (
                _IMAGE_INFIXES[kind] + (image_suffix or _get_default_suffix(source))
            )
            job_paths[kind] = directory / subdirectory / (_get_output_stem(source) + suffix)
        return Job(source, job_paths, tuple(job_paths[kind].parent for kind in directories))

    jobs = [create_job(source, subdirectory) for source, subdirectory in sources.items()]
    _reject_path_conflicts(jobs, [*sources, *filter(None, auxiliary_inputs)])
    return jobs


def _validate_output_file(kind: str, output: str, source_count: int, has_image_output: bool) -> None:
    argument_name = "OUTPUT" if kind == IMAGE_OUTPUT else f"--{kind.replace('_', '-')}"
    if source_count > 1:
        hint = ""
        if kind == IMAGE_OUTPUT:
            hint = "; to stack files, pass their directory or a quoted pattern"
        elif not has_image_output:
            hint = "; to read a directory or pattern as one image, pass --stack"
        raise ValueError(
            f"with {source_count} inputs, {argument_name} must be a directory such as results/, "
            f"not {output}{hint}"
        )
    if kind in _AUXILIARY_SUFFIXES:
        extension = "." + _AUXILIARY_SUFFIXES[kind].rpartition(".")[2]
        if not output.lower().endswith(extension):
            raise ValueError(
                f"{argument_name} must end in {extension}, or in / for a directory: got {output}"
            )


def _get_output_stem(source: str) -> str:
    """Return the name of `source` without its image suffix and glob characters."""
    name = Path(os.path.abspath(source)).name  # noqa: PTH100, because resolve() follows symbolic links
    stem = name[: len(name) - len(get_image_suffix(name))]
    return stem if Path(source).exists() else re.sub(r"\[.*?\]|[*?]", "", stem).strip("._- ") or "stack"


def _get_default_suffix(source: str) -> str:
    """Return the suffix of `source` if it is writable, else that of the most similar writable format."""
    suffix = get_image_suffix(next(iter(list_source_files(source)), source))
    if is_url(source) or suffix.endswith((".zip", ".ozx")):
        return ".ome.zarr"
    if suffix in _FITS_SUFFIXES and suffix.endswith((".gz", ".fz", ".bz2")):
        return ".fits"
    return suffix if suffix in WRITE_SUFFIXES else ".ome.tif"


def _get_file_id(path: Path) -> tuple[int, int] | Path:
    """Return a key that is equal for all paths of a file, including links and case variants."""
    with suppress(OSError):
        if (file_status := path.stat()).st_ino:
            return file_status.st_dev, file_status.st_ino
    return path.resolve()


def _reject_path_conflicts(jobs: Sequence[Job], inputs: Iterable[str | Path]) -> None:
    """Raise ValueError if an output is, contains or is inside an input, or if two outputs are equal."""
    input_paths = [path for source in inputs for path in list_source_files(source)]
    inputs_by_id = {_get_file_id(path): path for path in input_paths}
    inputs_by_ancestor = {directory: path for path in input_paths for directory in path.resolve().parents}
    sources_by_output: dict[str, str] = {}
    for job in jobs:
        for path in job.outputs.values():
            target = path.resolve()
            file_ids = map(_get_file_id, (target, *target.parents))
            if input_path := inputs_by_ancestor.get(target) or next(
                (inputs_by_id[file_id] for file_id in file_ids if file_id in inputs_by_id), None
            ):
                raise ValueError(f"writing {path} would overwrite the input {input_path}; use another path")
            # Paths that differ only in case are one file on macOS, Windows and many network file systems.
            if (key := str(target).casefold()) in sources_by_output:
                raise ValueError(
                    f"{sources_by_output[key]} and {job.source} would both be written to {path}; "
                    "rename one, or process them separately into two directories"
                )
            sources_by_output[key] = job.source
