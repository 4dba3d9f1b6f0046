"""The batch functions below the command line, as another front end calls them."""

import weakref

import numpy as np
import pytest

import lowlight as ll
from lowlight import formats
from lowlight.api.batch import BatchCancelled, BatchOptions, run_batch
from lowlight.api.batch_jobs import IMAGE_OUTPUT, plan_batch
from lowlight.api.denoise import plan_denoise

FRAME = np.random.default_rng(0).poisson(300, (32, 32)).astype(np.uint16)


def create_plan(image, progress):
    return plan_denoise(image.stack, ll.NoiseModel(1), method="bm3d", progress=progress)


@pytest.fixture
def jobs(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.tif").write_text("not an image")
    formats.write_all(tmp_path / "in/b.ome.tif", [FRAME] * 4)
    ll.write(tmp_path / "in/c.tif", FRAME)
    return plan_batch([str(tmp_path / "in")], {IMAGE_OUTPUT: f"{tmp_path}/out/"})


def test_each_file_has_a_result_and_monotonic_progress(jobs, tmp_path):
    assert not (tmp_path / "out").exists()
    reports = []
    results = list(
        run_batch(jobs, create_plan, BatchOptions(dtype="uint8"), lambda *report: reports.append(report))
    )
    assert [(result.status, result.image_count) for result in results] == [
        ("failed", 0),
        ("done", 4),
        ("done", 1),
    ]
    assert "a.tif" in results[0].message and "clipped" in results[2].warnings[-1]
    assert reports == sorted(reports) and {(1, 0.5), (1, 1), (2, 1)} <= set(reports)


def test_cancellation_stops_the_batch_with_no_partial_output(jobs, tmp_path):
    def cancel_halfway(job_index, fraction):
        if fraction >= 0.5:
            raise BatchCancelled

    results = run_batch(jobs, create_plan, progress=cancel_halfway)
    assert [result.status for result in results] == ["failed", "interrupted"]
    assert not list((tmp_path / "out").iterdir())


def test_plans_of_a_file_do_not_accumulate(jobs):
    references, live_counts = [], []

    def track_plan(image, progress):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(plan := create_plan(image, progress)))
        return plan

    assert next(run_batch(jobs[1:], track_plan)).status == "done"
    assert len(live_counts) == 4 and max(live_counts) <= 1
