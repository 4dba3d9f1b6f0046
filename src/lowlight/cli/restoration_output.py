"""The summaries and side outputs of each image that ``denoise`` or ``deconvolve`` restores.

This module imports NumPy, so the commands import it lazily.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import override

from lowlight.api.batch_job_writer import BatchImage, BatchObserver, ResultReader
from lowlight.api.batch_jobs import REPORT_OUTPUT
from lowlight.api.plan import Plan
from lowlight.cli.console import Console
from lowlight.cli.outputs import save_figure
from lowlight.cli.summaries import print_image_summary, print_plan_summary
from lowlight.core.atomic_write import write_atomically
from lowlight.core.progress import ProgressCallback
from lowlight.core.stack import Stack
lazy from lowlight.api.quality import assess_quality
lazy from lowlight.figures import create_restoration_report
lazy from lowlight.sparse.dictionary import get_dictionary_paths


@dataclass
class RestorationPrinter(BatchObserver):
    """Prints the steps of a job, saves its dictionaries, and if `needs_results`, reports its quality."""

    console: Console
    progress: ProgressCallback
    overwrite: bool
    dictionary_paths: Sequence[Path]
    needs_results: bool

    @override
    def start_image(self, image: BatchImage) -> None:
        if image.count > 1:
            self.console.select_image(image.index, image.label)
            self.console.print_line(f"  {image.label}, {image.index + 1} of {image.count}")
            metadata = image.stack.metadata
            self.console.update_result(index=metadata.get("image_index"), name=metadata.get("image_name"))
        print_image_summary(self.console, image.stack)

    @override
    def receive_plan(self, image: BatchImage, plan: Plan[Stack]) -> None:
        print_plan_summary(self.console, plan)
        if "save_dictionary" in image.job.outputs:
            self._save_dictionaries(
                image.job.get_image_output("save_dictionary", image.index, image.count), plan
            )

    @override
    def report_progress(self, fraction: float) -> None:
        self.progress(fraction)

    @override
    def receive_output(self, kind: str, path: Path) -> None:
        self.console.select_image(None)
        self.console.report_output(kind.removeprefix("save_"), path)

    @override
    def finish_image(self, image: BatchImage, plan: Plan[Stack], read_result: ResultReader) -> None:
        title = f"{plan.operation} {Path(image.job.source).name}"
        if image.count > 1:
            self.console.select_image(image.index, image.label)
            title += f", {image.label}"
        quality = assess_quality(plan, read_result, lambda _: self.progress(1))
        self.console.update_result(quality=quality.to_dict())
        if lines := quality.describe():
            self.console.print_field("quality", "\n".join(lines))
        self.console.print_warnings(*quality.warnings)
        if REPORT_OUTPUT in image.job.outputs:
            path = image.job.get_image_output(REPORT_OUTPUT, image.index, image.count)
            save_figure(
                self.console,
                path,
                create_restoration_report(plan, title, read_result, quality),
                self.overwrite,
            )

    def _save_dictionaries(self, path: Path, plan: Plan) -> None:
        dictionaries = plan.dictionaries
        if not any(dictionaries):
            self.console.print_warnings("No dictionary was learned from this image, so none is saved.")
        for channel, channel_path, dictionary in get_dictionary_paths(path, dictionaries):
            with write_atomically(channel_path, self.overwrite, self.dictionary_paths) as temporary_path:
                dictionary.save(temporary_path)
            kind = f"dictionary.{channel}" if len(dictionaries) > 1 else "dictionary"
            self.console.report_output(kind, channel_path)
