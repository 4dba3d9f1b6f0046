"""Running the jobs of `batch_jobs.plan_batch`, with a result per file, progress and cancellation."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, override

from lowlight.api.batch_job_writer import (
    COLLECTION_OUTPUTS,
    BatchImage,
    BatchObserver,
    JobWriter,
    PlanFactory,
    needs_all_plans,
)
from lowlight.api.batch_jobs import IMAGE_OUTPUT, FileSetTracker, Job, is_fits_path
from lowlight.api.batch_options import EAGER_PIXEL_LIMIT, BatchOptions
from lowlight.api.plan import Plan
from lowlight.core.dask_source import get_array_source
from lowlight.core.diagnostics import LowlightWarning
from lowlight.core.progress import ProgressCallback, ignore_progress
from lowlight.core.provenance import Record
from lowlight.core.stack import Stack
from lowlight.formats import get_image_suffix, read_all

__all__ = [
    "BatchCancelled", "BatchImage", "BatchObserver", "BatchOptions", "JobResult", "JobRunner", "run_batch",
]  # fmt: skip


class BatchCancelled(BaseException):
    """Raised by a progress callback to stop a batch. Like KeyboardInterrupt, it is not a failure of a job."""


@dataclass
class JobResult:
    """The outcome of one job: a row of a batch's table."""

    source: str
    status: Literal["done", "failed", "skipped", "interrupted"] = "done"
    message: str = ""
    """The error, or the reason for skipping."""
    outputs: dict[str, Path] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    """One per image."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def image_count(self) -> int:
        return len(self.records)

    def to_dict(self) -> dict[str, object]:
        """Return the fields, with paths as text."""
        return vars(self) | {"outputs": {kind: str(path) for kind, path in self.outputs.items()}}


class JobRunner:
    """Runs the jobs of one batch in order, each with `find_skip_reason` and then `restore_job`."""

    def __init__(self, create_plan: PlanFactory, options: BatchOptions):
        self._create_plan, self._options, self._file_sets = create_plan, options, FileSetTracker()

    def find_skip_reason(self, job: Job) -> str | None:
        """Return why `job` needs no work; None if it must run."""
        return self._file_sets.find_skip_reason(
            job, COLLECTION_OUTPUTS if self._options.skip_existing else ()
        )

    def restore_job(self, job: Job, observer: BatchObserver) -> None:
        """Restore the images of `job`, and write its outputs. Each appears only when it is complete."""
        options, image_path = self._options, job.outputs[IMAGE_OUTPUT]
        if options.has_error_extension and not is_fits_path(image_path):
            raise ValueError(f"an ERR extension requires a FITS output, not {image_path}")
        if options.skip_existing:
            job = replace(
                job, outputs={kind: path for kind, path in job.outputs.items() if not path.exists()}
            )
        # Only a lazy result can be resumed as a Zarr store.
        is_lazy = options.is_lazy or get_image_suffix(image_path).endswith(".zarr")
        pixel_limit = 0 if is_lazy else EAGER_PIXEL_LIMIT
        stacks = options.open_images(job.source, pixel_limit)
        if len(stacks) > 1 and pixel_limit and needs_all_plans(job, observer):
            stacks = options.open_images(job.source, pixel_limit := pixel_limit // len(stacks))
        # The files of a single image are known, so the headers are not parsed again.
        input_paths = stacks[0].metadata.get("files", ()) if len(stacks) == 1 else ()
        self._file_sets.register_files(job, input_paths if input_paths and options.image is None else None)
        job.prepare_outputs(options.overwrite, input_paths)

        writer = JobWriter(job, stacks, self._create_plan, options, observer)
        writer.write_outputs()
        if observer.needs_results:
            # The output is read, so that no tile is restored twice.
            results = list(read_all(image_path, flags=0, load=pixel_limit))
            # A plate groups its fields by well, whatever the order of the input.
            results_by_well = {_get_well_key(result): result for result in results}
            for restored in writer.restored_images:
                key, index = _get_well_key(restored.image.stack), restored.image.index
                is_unique = key is not None and len(results_by_well) == len(results)
                result = (results_by_well.get(key) if is_unique else None) or results[index]
                source = get_array_source(result.data)
                observer.finish_image(restored.image, restored.plan, source.__getitem__)


def _get_well_key(stack: Stack) -> tuple[str, str, int] | None:
    well = stack.metadata.get("well")
    return (well["row"], well["column"], well["field"]) if well else None


def run_batch(
    jobs: Sequence[Job],
    create_plan: PlanFactory,
    options: BatchOptions | None = None,
    progress: Callable[[int, float], None] | None = None,
) -> Iterator[JobResult]:
    """Run `jobs` in order, and yield the result of each. A job that fails does not stop the batch.

    Parameters
    ----------
    jobs : sequence of Job
        From `plan_batch`, with an `IMAGE_OUTPUT`.
    create_plan : callable
        Called as ``create_plan(image, progress)`` for each `BatchImage`.
    options : BatchOptions, optional
    progress : callable, optional
        Called from any thread with the index of the job and its completed fraction. If it raises
        `BatchCancelled`, that job is yielded as "interrupted", and is the last.
    """
    runner = JobRunner(create_plan, options or BatchOptions())
    for index, job in enumerate(jobs):
        result, start_time = JobResult(job.source), time.monotonic()
        collector = _ResultCollector(result, partial(progress, index) if progress else ignore_progress)
        try:
            with collector.capture_warnings():
                collector.report_progress(0)
                if reason := runner.find_skip_reason(job):
                    result.status, result.message = "skipped", reason
                else:
                    runner.restore_job(job, collector)
        except BatchCancelled:
            result.status = "interrupted"
        except Exception as error:
            lines = [str(error) or type(error).__name__, *getattr(error, "__notes__", ())]
            result.status, result.message = "failed", ". ".join(lines)
        result.notes, result.warnings = (
            list(dict.fromkeys(texts)) for texts in (result.notes, result.warnings)
        )
        result.seconds = time.monotonic() - start_time
        yield result
        if result.status == "interrupted":
            return


@dataclass
class _ResultCollector(BatchObserver):
    result: JobResult
    progress: ProgressCallback

    @override
    def receive_plan(self, image: BatchImage, plan: Plan[Stack]) -> None:
        prefix = f"{image.label}: " if image.count > 1 else ""
        self.result.records.append(plan.record)
        self.result.notes += [prefix + text for text in (*image.stack.metadata.get("notes", ()), *plan.notes)]
        self.result.warnings += [prefix + text for text in plan.warnings]

    @override
    def report_progress(self, fraction: float) -> None:
        self.progress(fraction)

    @override
    def receive_output(self, kind: str, path: Path) -> None:
        self.result.outputs[kind] = path

    @contextmanager
    def capture_warnings(self) -> Iterator[None]:
        """Add Lowlight's warnings to the result, and show the others as usual."""
        show_warning = warnings.showwarning

        def collect_warning(
            message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
        ) -> None:
            if issubclass(category, LowlightWarning):
                self.result.warnings.append(str(message))
            else:
                show_warning(message, category, *args, **kwargs)

        with warnings.catch_warnings(action="always", category=LowlightWarning):
            warnings.showwarning = collect_warning
            yield
