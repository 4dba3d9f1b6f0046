"""The job runner, the debouncer and the collapsible section."""

import subprocess
import sys
import threading
import warnings

import pytest
from qtpy.QtCore import QObject

from lowlight.plugin.widgets.debouncer import Debouncer
from lowlight.plugin.workers import JobRunner


@pytest.fixture
def parent(session_viewer, wait_for_threads):
    yield (parent := QObject())
    wait_for_threads()
    parent.deleteLater()


def test_new_job_waits_for_running_job_and_discards_earlier_results(parent, qtbot):
    started, unblocked, calls, outcomes = threading.Event(), threading.Event(), [], []

    def run_first_job(job):
        started.set()
        unblocked.wait(60)
        calls.append("first")

    runner = JobRunner(parent, outcomes.append)
    runner.start_job(run_first_job, outcomes.append)
    assert started.wait(60)
    runner.start_job(lambda job: calls.append("second"), outcomes.append)
    replaced_job = runner.job
    runner.start_job(lambda job: calls.append("third") or "result", outcomes.append)
    qtbot.wait(50)
    assert calls == [] and replaced_job.is_cancelled and replaced_job.is_finished
    unblocked.set()
    qtbot.waitUntil(lambda: runner.job is None, timeout=60_000)
    assert calls == ["first", "third"] and outcomes == ["result"]


def test_runtime_error_in_job_is_delivered_on_gui_thread(parent, qtbot):
    def raise_error(job):
        raise RuntimeError

    deliveries = []
    runner = JobRunner(parent, lambda error: deliveries.append((type(error), threading.current_thread())))
    runner.start_job(raise_error, print)
    qtbot.waitUntil(lambda: runner.job is None, timeout=60_000)
    assert deliveries == [(RuntimeError, threading.main_thread())]


def test_running_job_leaves_warning_filters_unchanged(parent, qtbot):
    runner, outcomes = JobRunner(parent, print), []
    expected_filters = list(warnings.filters)
    runner.start_job(lambda job: list(warnings.filters), outcomes.append)
    qtbot.waitUntil(lambda: runner.job is None, timeout=60_000)
    assert outcomes == [expected_filters]


def test_interpreter_exit_cancels_running_job():
    code = """
import threading, time
from qtpy.QtCore import QCoreApplication
from lowlight.plugin.workers import JobRunner

def run_forever(job):
    started.set()
    while True:
        job.raise_if_cancelled()
        time.sleep(0.01)

app, started = QCoreApplication([]), threading.Event()
JobRunner(app, print).start_job(run_forever, print)
started.wait()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_debouncer_calls_only_last_callback_unless_cancelled(parent, qtbot):
    debouncer, calls = Debouncer(parent), []
    for index in range(3):
        debouncer.schedule_call(lambda index=index: calls.append(index))
    qtbot.waitUntil(lambda: not debouncer.is_pending)
    debouncer.schedule_call(lambda: calls.append("cancelled"), delay_ms=0)
    debouncer.cancel()
    qtbot.wait(20)
    assert calls == [2] and not debouncer.is_pending


def test_expert_section_grows_with_rows_that_appear_after_expansion(open_widget, qtbot):
    widget = open_widget("Denoise")
    assert not widget.method.native.isVisible()
    widget.expert_section.toggleButton().click()
    qtbot.waitUntil(widget.method.native.isVisible)
    widget.noise.source.value = "Camera values"
    qtbot.waitUntil(lambda: widget.expert_form.height() >= widget.expert_form.minimumSizeHint().height())
    widget.expert_section.toggleButton().click()
    assert not widget.method.native.isVisible()
