"""Computing and writing each chunk of an array once, on the current dask scheduler."""

import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, cast
from uuid import uuid4

from lowlight.core.parallel import get_cpu_count
from lowlight.core.progress import ProgressCallback
from lowlight.core.types import Array, Window
from lowlight.formats.dtype_conversion import ConversionCounts
from lowlight.formats.streaming.chunks import ChunkReader, ChunkWriter, WriteChunks

if TYPE_CHECKING:
    import distributed
    from dask.typing import Key, SchedulerGetCallable

type _ChunkFuture = Future[ConversionCounts] | distributed.Future[ConversionCounts | Array]

_POLL_SECONDS = 0.1
# One chunk that is being computed, and one that is queued.
_PENDING_CHUNKS_PER_THREAD = 2


def stream_chunks(
    chunks: WriteChunks,
    write_chunk: ChunkWriter,
    report_progress: ProgressCallback,
    *,
    write_on_workers: bool = False,
    completed_chunks: Mapping[int, ConversionCounts] | None = None,
    on_chunk_written: Callable[[int, ConversionCounts], None] | None = None,
) -> ConversionCounts:
    """Compute and write the chunks of an array. Both callbacks run on the calling thread.

    Parameters
    ----------
    chunks : WriteChunks
    write_chunk : ChunkWriter
    report_progress : callable
        Receives the completed fraction.
    write_on_workers : bool
        Whether a cluster's workers write their own chunks. Otherwise this process does, because network file
        systems do not isolate concurrent writes from several machines to one file.
    completed_chunks : mapping, optional
        The counts of the chunks to skip, by index.
    on_chunk_written : callable, optional
        Receives the index and the counts of each chunk after it is written.

    Returns
    -------
    ConversionCounts
        The total, including `completed_chunks`.
    """
    executor = _ChunkExecutor(chunks, write_chunk, report_progress, completed_chunks or {}, on_chunk_written)
    executor.update_progress()
    if chunks.dask_array is None:
        executor.run_in_threads(get_cpu_count())
        return executor.counts

    import dask
    import dask.local
    import dask.threaded
    from dask.base import get_scheduler

    # `get_scheduler` imports distributed to look for a client, which takes longer than writing most files.
    is_configured = "distributed" in sys.modules or dask.config.get("scheduler", None)
    array = chunks.dask_array
    scheduler = get_scheduler(collections=[array]) if is_configured else array.__dask_scheduler__
    client = getattr(scheduler, "__self__", None)
    thread_counts = {
        dask.threaded.get: dask.config.get("num_workers", None) or get_cpu_count(),
        dask.local.get_sync: 1,
    }
    thread_count = thread_counts.get(scheduler)
    if hasattr(client, "scheduler_info"):
        executor.run_on_cluster(cast("distributed.Client", client), write_on_workers)
    elif chunks.read_chunk and thread_count:
        executor.run_in_threads(thread_count)
    else:
        executor.run_graph(scheduler, thread_count)
    return executor.counts


def _copy_chunk(read_chunk: ChunkReader, write_chunk: ChunkWriter, window: Window) -> ConversionCounts:
    return write_chunk(window, read_chunk(window))


def _read_chunk(read_chunk: ChunkReader, window: Window) -> Array:
    return read_chunk(window)


def _return_value[T](value: T) -> T:
    return value


class _ChunkExecutor:
    def __init__(
        self,
        chunks: WriteChunks,
        write_chunk: ChunkWriter,
        report_progress: ProgressCallback,
        completed_chunks: Mapping[int, ConversionCounts],
        on_chunk_written: Callable[[int, ConversionCounts], None] | None,
    ):
        self._chunks, self._write_chunk = chunks, write_chunk
        self._report_progress, self._on_chunk_written = report_progress, on_chunk_written
        self._completed_count, self._chunk_count = len(completed_chunks), len(chunks)
        self._pending = (
            (index, window) for index, window in enumerate(chunks) if index not in completed_chunks
        )
        self._running_fractions: dict[int, float] = {}
        self._is_stopped = False
        self.counts = sum(completed_chunks.values(), ConversionCounts())

    def update_progress(self) -> None:
        completed = self._completed_count + sum(self._running_fractions.copy().values())
        self._report_progress(min(completed / self._chunk_count, 1))

    def run_in_threads(self, thread_count: int) -> None:
        """Read the source directly, which allows progress and cancellation within a tile."""
        read_chunk = self._chunks.read_chunk
        assert read_chunk

        def copy_chunk(index: int, window: Window) -> ConversionCounts:
            def record_progress(fraction: float) -> None:
                if self._is_stopped:
                    raise CancelledError
                self._running_fractions[index] = fraction

            return self._write_chunk(window, read_chunk(window, record_progress))

        with ThreadPoolExecutor(thread_count, thread_name_prefix="lowlight-write") as pool:
            jobs = (
                (index, window, pool.submit(copy_chunk, index, window)) for index, window in self._pending
            )
            self._collect_results(jobs, lambda: _PENDING_CHUNKS_PER_THREAD * thread_count)

    def run_graph(self, scheduler: SchedulerGetCallable, thread_count: int | None) -> None:
        """Compute all chunks in one graph, because they may share tasks."""
        graph, jobs = self._build_graph(include_writes=True)
        indices_by_key = {key: index for index, _, key in jobs}

        def on_task_done(key: Key, result: ConversionCounts, *_: object) -> None:
            if key in indices_by_key:
                self._record_chunk(indices_by_key[key], result)
            self.update_progress()

        with ExitStack() as exit_stack:
            options: dict[str, object] = {"callbacks": [(None, None, None, on_task_done, None)]}
            if thread_count and thread_count > 1:  # dask's global pool would keep writing after a failure
                options["pool"] = exit_stack.enter_context(ThreadPoolExecutor(thread_count))
            scheduler(graph, list(indices_by_key), **options)

    def run_on_cluster(self, client: distributed.Client, write_on_workers: bool) -> None:
        """Every task input can be recomputed, so a failed worker loses only the results that it held."""
        if not self._chunks.read_chunk:
            graph, keyed_jobs = self._build_graph(include_writes=write_on_workers)
            futures = client.get(graph, [key for *_, key in keyed_jobs], sync=False)[::-1]
            jobs = ((index, window, futures.pop()) for index, window, _ in keyed_jobs)
            self._collect_results(jobs, lambda: self._chunk_count)
            return
        submit: Callable[..., _ChunkFuture] = partial(client.submit, pure=False)
        # As task results, the reader and writer are sent to each worker once instead of with every chunk.
        arguments: list[object] = [submit(partial(_return_value, self._chunks.read_chunk))]
        if write_on_workers:
            arguments.append(submit(partial(_return_value, self._write_chunk)))
        task = _copy_chunk if write_on_workers else _read_chunk
        jobs = ((index, window, submit(task, *arguments, window)) for index, window in self._pending)
        self._collect_results(
            jobs, lambda: _PENDING_CHUNKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        )

    def _record_chunk(self, index: int, counts: ConversionCounts) -> None:
        self._completed_count += 1
        self.counts += counts
        self._running_fractions.pop(index, None)
        if self._on_chunk_written:
            self._on_chunk_written(index, counts)

    def _build_graph(self, include_writes: bool) -> tuple[dict[Key, object], list[tuple[int, Window, Key]]]:
        """Return the tasks, and the index, window and output key of each pending chunk."""
        from dask.optimization import cull

        graph, chunk_keys = self._chunks.build_graph()
        name, jobs = f"store-{uuid4().hex}", []
        for index, window in self._pending:
            if include_writes:
                graph[name, index] = (partial(self._write_chunk, window), chunk_keys[index])
            jobs.append((index, window, (name, index) if include_writes else chunk_keys[index]))
        return cull(graph, [key for *_, key in jobs])[0], jobs

    def _collect_results(
        self, jobs: Iterator[tuple[int, Window, _ChunkFuture]], get_max_running: Callable[[], int]
    ) -> None:
        """Keep up to `get_max_running()` jobs running, and write the pixels of those that return any."""
        done_indices: SimpleQueue[int] = SimpleQueue()
        running: dict[int, tuple[Window, _ChunkFuture]] = {}

        def mark_done(index: int, _future: object) -> None:
            done_indices.put(index)

        try:
            while True:
                for index, window, future in islice(jobs, max(get_max_running() - len(running), 0)):
                    running[index] = window, future
                    future.add_done_callback(partial(mark_done, index))
                if not running:
                    return
                try:
                    index = done_indices.get(timeout=_POLL_SECONDS)
                except Empty:
                    pass
                else:
                    window, future = running.pop(index)
                    self._record_chunk(index, self._write_result(window, future.result()))
                self.update_progress()
        finally:
            self._is_stopped = True
            for _, future in running.values():
                future.cancel()

    def _write_result(self, window: Window, result: ConversionCounts | Array) -> ConversionCounts:
        return result if isinstance(result, ConversionCounts) else self._write_chunk(window, result)
