"""The restoration of one job: every image of a file is restored, and written in the same structure."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lowlight.api.batch_jobs import DEFECT_OUTPUT, IMAGE_OUTPUT, STD_OUTPUT, Job, is_fits_path
from lowlight.api.batch_options import BatchOptions
from lowlight.api.plan import Plan
from lowlight.core.diagnostics import emit_warnings
from lowlight.core.progress import ProgressCallback
from lowlight.core.stack import Stack
from lowlight.core.types import Array, Window
from lowlight.formats import write_all

COLLECTION_OUTPUTS = (IMAGE_OUTPUT, STD_OUTPUT, DEFECT_OUTPUT)
"""The outputs that hold all images of a job, in the order in which they are written."""

# The metadata of an image that do not apply to a map of its errors or defects.
_IMAGE_ONLY_KEYS = ("fits_layout", "display_ranges")

type PlanFactory = Callable[[BatchImage, ProgressCallback], Plan[Stack]]
"""Returns the plan of one image. It passes the callback to the planner, so that tuning can be cancelled."""
type ResultReader = Callable[[Window], Array]


@dataclass(frozen=True, eq=False)
class BatchImage:
    """One of the `count` images that a job restores."""

    job: Job
    stack: Stack
    index: int
    count: int

    @property
    def label(self) -> str:
        """The index that selects the image in its file, and its name if it has one."""
        name = self.stack.metadata.get("image_name")
        return f"image {self.stack.metadata.get('image_index', self.index)}{f' ({name})' if name else ''}"


class BatchObserver:
    """Receives the steps of a job, in the order of these methods. By default it ignores them."""

    needs_results = False
    """Whether `finish_image` is called. Every plan of a job is then kept until its outputs are written."""

    def start_image(self, image: BatchImage) -> None:
        """Called before `image` is planned."""

    def receive_plan(self, image: BatchImage, plan: Plan[Stack]) -> None:
        """Called before any tile of `image` is restored."""

    def report_progress(self, fraction: float) -> None:
        """Called from any thread with the completed fraction of the job. It cancels by raising."""

    def receive_output(self, kind: str, path: Path) -> None:
        """Called when the output `kind` is complete."""

    def finish_image(self, image: BatchImage, plan: Plan[Stack], read_result: ResultReader) -> None:
        """Called for each image after all are written. `read_result` reads a window of the output file."""


@dataclass(frozen=True, eq=False)
class RestoredImage:
    image: BatchImage
    plan: Plan[Stack]
    result: Stack
    std: Stack | None


class JobWriter:
    """Plans each image when the first output needs it, so that a plate takes the memory of one well."""

    def __init__(
        self,
        job: Job,
        stacks: Sequence[Stack],
        create_plan: PlanFactory,
        options: BatchOptions,
        observer: BatchObserver,
    ):
        self._job, self._stacks, self._create_plan = job, stacks, create_plan
        self._options, self._observer = options, observer
        self._keeps_images = needs_all_plans(job, observer)
        self._exit_stack, self._fraction = ExitStack(), 0.0
        self.restored_images: list[RestoredImage] = []
        """Empty unless `needs_all_plans`."""

    def write_outputs(self) -> None:
        """Write those of `COLLECTION_OUTPUTS` that the job has."""
        with self._exit_stack:
            for kind in COLLECTION_OUTPUTS:
                if path := self._job.outputs.get(kind):
                    self._write_output(kind, path)
                    self._observer.receive_output(kind, path)

    def _write_output(self, kind: str, path: Path) -> None:
        count = len(self._stacks)
        has_errors = self._find_error_extensions(path) if kind == IMAGE_OUTPUT else [False] * count
        # The image index of each stack that is written, and whether it is an ERR extension.
        items = [(n, is_error) for n in range(count) for is_error in (False, True)[: 1 + has_errors[n]]]

        def generate_stacks() -> Iterator[Stack]:
            for index, has_error in enumerate(has_errors):
                with self._open_image(index, has_error, path.parent) as restored:
                    yield _select_output(kind, restored)
                    if has_error:
                        yield _select_output(STD_OUTPUT, restored)
                del restored

        def report_write_progress(fraction: float) -> None:
            item_index = min(int(fraction * len(items)), len(items) - 1)
            image_index, is_error = items[item_index]
            self._report_progress(image_index, 1 if is_error else fraction * len(items) - item_index)

        write_all(
            path,
            generate_stacks(),
            self._options.dtype if kind == IMAGE_OUTPUT else None,
            count=len(items),
            overwrite=self._options.overwrite,
            progress=report_write_progress,
        )

    def _find_error_extensions(self, path: Path) -> list[bool]:
        """Return whether each image gets an ERR extension: that of the input describes raw pixels."""
        if self._options.has_error_extension or not (is_fits_path(path) and is_fits_path(self._job.source)):
            return [self._options.has_error_extension] * len(self._stacks)
        layouts = (stack.metadata.get("fits_layout") for stack in self._stacks)
        return [bool(layout and layout["has_error_extension"]) for layout in layouts]

    @contextmanager
    def _open_image(self, index: int, has_error: bool, directory: Path) -> Iterator[RestoredImage]:
        if index < len(self.restored_images):
            yield self.restored_images[index]
            return
        with self._exit_stack.enter_context(ExitStack()) as image_exit_stack:
            image = BatchImage(self._job, self._stacks[index], index, len(self._stacks))
            try:
                image = replace(image, stack=self._options.apply_axes(image.stack))
                restored = self._restore_image(image, has_error, directory, image_exit_stack)
            except Exception as error:
                if image.count > 1:
                    error.add_note(f"This occurred in {image.label}, one of {image.count}")
                raise
            if self._keeps_images:
                self.restored_images.append(restored)
                self._exit_stack.enter_context(image_exit_stack.pop_all())
            yield restored

    def _restore_image(
        self, image: BatchImage, has_error: bool, directory: Path, exit_stack: ExitStack
    ) -> RestoredImage:
        self._observer.start_image(image)
        layout, path = image.stack.metadata.get("fits_layout"), self._job.outputs.get(IMAGE_OUTPUT)
        if path and not is_fits_path(path) and not image.index and layout and layout["other_names"]:
            emit_warnings([f"Only a FITS output keeps the extensions {', '.join(layout['other_names'])}."])
        plan = self._create_plan(image, lambda _: self._report_progress(image.index, 0))
        self._observer.receive_plan(image, plan)
        report_progress = partial(self._report_progress, image.index)
        if not (has_error or STD_OUTPUT in self._job.outputs):
            return RestoredImage(image, plan, plan.get_result(report_progress), None)
        if plan.image.is_lazy:
            return RestoredImage(image, plan, *exit_stack.enter_context(plan.open_result_with_std(directory)))
        return RestoredImage(image, plan, *plan.get_result_with_std(report_progress))

    def _report_progress(self, image_index: int, image_fraction: float) -> None:
        self._fraction = max(self._fraction, (image_index + image_fraction) / len(self._stacks))
        self._observer.report_progress(self._fraction)


def needs_all_plans(job: Job, observer: BatchObserver) -> bool:
    """Return whether the plans of `job` are used again after its first output is written."""
    return observer.needs_results or sum(kind in job.outputs for kind in COLLECTION_OUTPUTS) > 1


def _select_output(kind: str, restored: RestoredImage) -> Stack:
    result, plan = restored.result, restored.plan
    if kind == IMAGE_OUTPUT:
        return result
    if kind == STD_OUTPUT:
        assert restored.std is not None
        pixels, record = restored.std.data, restored.std.metadata["lowlight"]
    else:
        pixels = plan.defects.get_map() if plan.defects else np.broadcast_to(np.uint8(0), result.data.shape)
        settings = {"correct_defects": plan.settings["correct_defects"]}
        record = plan.image.create_record("detect_defects", settings)
    metadata = {key: value for key, value in result.metadata.items() if key not in _IMAGE_ONLY_KEYS}
    return Stack(pixels, result.axes, result.scale, result.units, metadata | {"lowlight": record})
