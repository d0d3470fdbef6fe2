"""Measuring, settling and shrinking. Real workers do the CPU's part, and a script stands in for GPUs."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from draftpod.errors import DraftpodError, UnfitHostError
from draftpod.machine.catalog import hypothetical_machine
from draftpod.machine.cluster import Cluster
from draftpod.machine.probe import probe
from draftpod.model.chat import Sampling
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.target.shape import TargetShape
from draftpod.plan.train import plan_training
from draftpod.plan.workload import Workload
from draftpod.settings import Settings
from draftpod.train.ops.utils import is_out_of_gpu_memory
from draftpod.train.protocol.events import Evaluated, Ready, Stepped, Timed
from draftpod.train.protocol.job import Fp8RefusedError
from draftpod.train.supervisor import attempts, launcher
from draftpod.train.supervisor.attempts import MAX_ATTEMPTS, Attempts
from draftpod.train.supervisor.evaluate import evaluate_export
from draftpod.train.supervisor.inputs import Models
from draftpod.train.supervisor.launcher import OutOfMemoryError, WorkerLostError
from draftpod.workspace import Workspace
from tests.plan.conftest import QWEN_27B
from tests.support.cgroup import memory_cgroup
from tests.support.training import corpus_of, make_job, of_kind, row, target_shape, work

ROWS = [row(length) for length in range(20, 60, 5)]


def attempts_on(machine, workload, job, **settings):
    workspace = SimpleNamespace(machine=machine, settings=Settings(**settings), kernel_cache_env=dict)
    workspace.check_host = lambda **_: None
    return Attempts(workspace, workload, Cluster()).events(lambda plan: job.model_copy(update={"plan": plan}))


@pytest.fixture
def on_eight_gpus(toy, tmp_path, monkeypatch):
    """Returns the jobs that were started, given what happens in each."""
    target = TargetShape.from_config(QWEN_27B)
    workload = Workload.typical(target, DrafterShape.for_target(target, Settings(), 0), Settings(), 1e9, 8192)
    started = []

    def run(happens):
        @contextmanager
        def launch_workers(job, *_):
            started.append(job)
            rate = {"calibrate_target": 3600, "calibrate_drafter": 25_000}.get(job.task)
            yield [Timed(tokens_per_second=rate)] if rate else happens(len(started) - 2)

        monkeypatch.setattr(attempts, "launch_workers", launch_workers)
        list(attempts_on(hypothetical_machine("8xRTX-PRO-6000"), workload, make_job(tmp_path, toy(), ROWS)))

    return run, started


def test_one_process_measures_each_role_and_the_layout_follows(on_eight_gpus):
    run, started = on_eight_gpus
    run(lambda _: [Ready(first_step=0, total_steps=9)])
    assert [(job.task, len(job.roles)) for job in started] == [
        ("calibrate_target", 1),
        ("calibrate_drafter", 1),
        ("train", 8),
    ]
    assert started[-1].plan.arrangement.name == "6-2 split"  # from the specs alone it is shared


def test_tries_after_running_out_of_memory_are_ever_smaller_and_bounded(on_eight_gpus):
    def overflow(_):
        raise OutOfMemoryError("Training process 7 ran out of GPU memory.", on_gpu=True)

    run, started = on_eight_gpus
    with pytest.raises(UnfitHostError, match="ran out of GPU memory"):
        run(overflow)
    assert [job.plan.chunk_anchors for job in started[2:]] == [4096, 2048, 1024, 512][:MAX_ATTEMPTS]


def test_fp8_that_fails_its_proof_is_planned_and_measured_again_in_bf16(on_eight_gpus, capsys):
    def refuse_fp8(_):
        if started[-1].plan.precision == "fp8":
            raise Fp8RefusedError("the target did not prove itself in it")
        return []

    run, started = on_eight_gpus
    run(refuse_fp8)
    assert [job.plan.precision for job in started] == ["fp8"] * 3 + ["bf16"] * 3
    assert "not fp8, since the target did not prove itself" in capsys.readouterr().err


def test_a_lost_worker_is_tried_again_with_the_same_plan_and_not_for_ever(on_eight_gpus):
    def hang(_):
        raise WorkerLostError("Training hung")

    run, started = on_eight_gpus
    with pytest.raises(WorkerLostError):
        run(hang)
    assert [job.plan for job in started[2:]] == [started[2].plan] * MAX_ATTEMPTS


def test_another_failure_is_not_tried_again(on_eight_gpus):
    def crash(_):
        raise DraftpodError("Training process 3 failed")

    run, started = on_eight_gpus
    with pytest.raises(DraftpodError, match="process 3 failed"):
        run(crash)
    assert len(started) == 3


@pytest.mark.parametrize("task", ["calibrate_target", "calibrate_drafter"])
def test_a_calibration_reports_a_rate_and_trains_nothing(toy, tmp_path, task):
    (event,) = work(make_job(tmp_path, toy(), ROWS).model_copy(update={"task": task}))
    assert event.tokens_per_second > 0


def test_a_worker_that_the_kernel_kills_for_memory_is_tried_again_with_the_same_result(toy, tmp_path, monkeypatch):
    recipe = {"epochs": 1, "batch_size": 4, "block_size": 4, "chunk_anchors": 64}
    job = make_job(tmp_path, toy(), ROWS, **recipe)
    expected = [step.loss for step in of_kind(work(make_job(tmp_path / "roomy", toy(), ROWS, **recipe)), Stepped)]
    workload = Workload.typical(target_shape(toy()), job.drafter, job.settings, 300, 55)
    commands, python_module = [], launcher.python_module
    with memory_cgroup(40 * 2**20) as too_small:

        def squeezed_at_first(*arguments):
            commands.append(too_small * (not commands) + python_module(*arguments))
            return commands[-1]

        monkeypatch.setattr(launcher, "python_module", squeezed_at_first)
        events = list(attempts_on(probe(), workload, job, **recipe))
    assert len(commands) == 2
    assert '"chunk_anchors":32' in (tmp_path / "job.json").read_text()
    assert [step.loss for step in of_kind(events, Stepped)] == pytest.approx(expected, rel=1e-5)


def test_the_evaluation_after_fp8_is_in_bf16_and_free_of_pins_that_only_fp8_fits(toy, tmp_path, monkeypatch):
    started, target = [], TargetShape.from_config(QWEN_27B)

    @contextmanager
    def launch_workers(job, *_):
        started.append(job.plan)
        yield [Evaluated(step=0, acceptance_length=6, interval=None, by_slot=[], rows=1, blocks=1, as_served=True)]

    monkeypatch.setattr(attempts, "launch_workers", launch_workers)
    settings = Settings(layout="shared", target_gpus="0,1,2,3,4,5,6", chunk_anchors=512, precision="fp8")
    models = Models(None, target, DrafterShape.for_target(target, settings, 0))
    corpus = corpus_of(tmp_path / "corpus", [row(8192).example, row(8000).example], holdout=1)
    workspace = Workspace(
        hypothetical_machine("8xH100"), SimpleNamespace(folder=toy()), False, settings, None, tmp_path, True
    )
    workspace.storage = SimpleNamespace(kernels=None)
    plan = plan_training(workspace.machine, corpus.workload(target, models.drafter, settings), settings)
    assert evaluate_export(workspace, models, corpus, Sampling(), tmp_path, plan).acceptance_length == 6
    assert (plan.precision, started[0].precision, started[0].arrangement.gpus) == ("fp8", "bf16", tuple(range(7)))


def test_running_out_of_gpu_memory_is_recognised_in_each_librarys_words():
    errors = [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"),
    ]
    assert all(map(is_out_of_gpu_memory, errors))
    assert not is_out_of_gpu_memory(RuntimeError("out of resource: shared memory"))
