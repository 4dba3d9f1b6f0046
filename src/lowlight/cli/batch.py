"""The loop over the jobs of a command. A failed job is reported, and does not stop the batch."""

from collections.abc import Callable, Sequence

from lowlight.cli.console import Console
from lowlight.cli.options import InputOptions
from lowlight.cli.summaries import print_image_summary
lazy from lowlight.api.batch_jobs import IMAGE_OUTPUT, FileSetTracker, Job
lazy from lowlight.core.stack import Stack


def track_jobs(
    console: Console,
    jobs: Sequence[Job],
    find_skip_reason: Callable[[Job], str | None],
    run_job: Callable[[Job], None],
) -> None:
    """Call `run_job` for each job that has no reason to be skipped, and collect a result per job."""
    for job_number, job in enumerate(jobs, 1):
        with console.track_input(job.source, f"[{job_number}/{len(jobs)}]" if len(jobs) > 1 else ""):
            if reason := find_skip_reason(job):
                console.skip_input(reason)
            else:
                run_job(job)


def run_jobs(
    console: Console,
    jobs: Sequence[Job],
    input_options: InputOptions,
    process_job: Callable[[Job, Stack], None],
    overwrite: bool = False,
    skip_existing: bool = False,
    eager_pixel_limit: int = 0,
) -> None:
    """Read one image of each job, and call `process_job` with it."""
    file_sets, required_kinds = FileSetTracker(), [IMAGE_OUTPUT] if skip_existing else []

    def run_job(job: Job) -> None:
        stack = input_options.read_stack(job.source, eager_pixel_limit)
        input_paths = stack.metadata.get("files", ())
        file_sets.register_files(job, input_paths)
        job.prepare_outputs(overwrite, input_paths)
        print_image_summary(console, stack)
        process_job(job, stack)

    track_jobs(console, jobs, lambda job: file_sets.find_skip_reason(job, required_kinds), run_job)
