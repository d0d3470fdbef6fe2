"""`draftpod trial` on a tiny model. GPUs are made up where a step needs them, and SGLang is a stand-in process."""

import json

import pytest

from draftpod.cli import common
from draftpod.errors import DraftpodError, StoreError, UnfitHostError
from draftpod.machine import health
from draftpod.machine.probe import probe
from draftpod.measurements import MEASUREMENTS_VARIABLE
from draftpod.run.record import Run
from draftpod.trial import steps
from draftpod.workspace import Workspace
from tests.serve.test_serve import with_gpus
from tests.support.files import metrics, stored_rows, write_prompts
from tests.support.server import serving
from tests.support.sglang import FakeSglang

PROMPTS = 500
JOB = {"max_new_tokens": 12, "batch_size": 3, "block_size": 4, "draft_layers": 1, "anchors": 2, "epochs": 50}


@pytest.fixture
def trial(draftpod, toy, tmp_path, monkeypatch, workers_in_process):
    monkeypatch.setattr(steps, "TRAINED_STEPS", 4)
    job = JOB | {"model": toy(), "prompts": write_prompts(tmp_path, PROMPTS), "quality_gate": "report", "streams": 4}

    def run(**changes):
        given = {name: value for name, value in (job | changes).items() if value is not None}
        outcome = draftpod("trial", tmp_path / "run", **given)
        outcome.report = json.loads(max((tmp_path / "run/trials").glob("*.json")).read_text())
        outcome.states = {step["name"]: step["state"] for step in outcome.report["steps"]}
        return outcome

    return run


@pytest.fixture
def serves(monkeypatch, tmp_path):
    """Gives the machine a GPU once training has ended."""
    monkeypatch.setattr(Workspace, "check_host", lambda *_, **__: None)
    export = steps.Trial._export_and_serve

    def on_gpus(self, session):
        session.workspace.machine = with_gpus(session.workspace.machine)
        export(self, session)

    monkeypatch.setattr(steps.Trial, "_export_and_serve", on_gpus)
    return FakeSglang(monkeypatch, tmp_path)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_trial_runs_every_step_and_prices_the_whole_job(trial, serves, draftpod, tmp_path, monkeypatch):
    monkeypatch.setenv(MEASUREMENTS_VARIABLE, str(tmp_path / "measured"))
    outcome = trial(price=40)
    assert outcome.code == 0, outcome.err
    skipped = dict.fromkeys(["health", "nccl", "fp8"], "skipped")
    assert outcome.states == dict.fromkeys([*steps.COMMON_STEPS, *steps.TRAINING_STEPS], "passed") | skipped

    (small,) = (path for path in (tmp_path / "run/trials").iterdir() if path.is_dir())
    rows = stored_rows(small)
    mean_row = sum(len(row["input_ids"]) for row in rows) / len(rows)
    mean_answer = mean_row - sum(row["prompt_length"] for row in rows) / len(rows)
    report = outcome.report
    assert (len(rows), len(metrics(small, "stepped")), report["answer_tokens"]) == (8, 4, pytest.approx(mean_answer))
    assert report["answers_key"].endswith(f"max_new_tokens={JOB['max_new_tokens']}")
    rates = report["rates"]
    work_seconds = PROMPTS * (mean_answer / rates["generate"] + JOB["epochs"] * mean_row / rates["train"])
    trial_seconds = sum(step["seconds"] for step in report["steps"])
    assert report["job_hours"] * 3600 - trial_seconds == pytest.approx(work_seconds, rel=0.1)
    assert report["job_dollars"] == pytest.approx(40 * report["job_hours"])

    measured = {}
    for line in (tmp_path / "measured").read_text().splitlines():
        measured |= json.loads(line)
    assert {stage: measured[stage]["tokens_per_second"] for stage in rates} == rates
    assert not list(small.rglob("*.safetensors")) and not Run(str(tmp_path / "run")).exists
    assert "the whole job on this machine" in draftpod("logs", tmp_path / "run").out
    assert draftpod("status", tmp_path / "run", json=True).json["state"] == "tried"


@pytest.mark.parametrize(
    ("step", "function", "error"),
    [
        ("bucket", "draftpod.run.record.Run.check_writable", StoreError("503")),
        ("weights", "draftpod.workspace.Workspace.model_folder", UnfitHostError("2 MB/s")),
        ("generate", "draftpod.generate.stage.answer_all", DraftpodError("every server is down")),
        ("train", "draftpod.train.supervisor.attempts.launch_workers", DraftpodError("NCCL error")),
        ("export", "draftpod.export.fetch.check_tensors", DraftpodError("a tensor is missing")),
    ],
)
def test_the_step_that_fails_is_named_and_the_last(trial, monkeypatch, step, function, error):
    cause = str(error)
    monkeypatch.setattr(function, failing(error))
    outcome = trial()
    assert outcome.code == error.exit_code
    assert f"error: The trial failed at `{step}`. {cause}" in outcome.err
    names = list(outcome.states)
    assert outcome.states[step] == "failed"
    assert {outcome.states[name] for name in names[names.index(step) + 1 :]} == {"not run"}


def test_prompts_that_cannot_be_read_fail_before_any_weights(trial, tmp_path):
    outcome = trial(prompts=tmp_path / "absent.jsonl")
    assert (outcome.code, outcome.states["inputs"], outcome.states["weights"]) == (2, "failed", "not run")


def test_a_cluster_is_refused_before_its_nodes_wait_for_each_other(trial, monkeypatch):
    for name, value in {"NODES": "2", "NODE_RANK": "0", "RENDEZVOUS": "127.0.0.1:29500"}.items():
        monkeypatch.setenv(f"DRAFTPOD_{name}", value)
    outcome = trial()
    assert (outcome.code, outcome.states["inputs"], outcome.states["weights"]) == (2, "failed", "not run")
    assert "one node" in outcome.err


@pytest.mark.parametrize(("guess", "expected"), [(2, 4), (6, None)])
def test_answers_that_the_trial_cut_short_can_raise_the_guess_and_never_lower_it(trial, monkeypatch, guess, expected):
    monkeypatch.setattr(steps, "MAX_ANSWER_TOKENS", 4)
    monkeypatch.setattr(steps, "typical_answer", lambda _: guess)
    outcome = trial(role="generate")
    assert outcome.report["answer_tokens"] == pytest.approx(expected, abs=1)
    assert "it may take more" in outcome.err


@pytest.mark.parametrize(("step", "broken"), [("health", {("compute", (1,))}), ("nccl", {("copy",), ("exchange",)})])
def test_one_broken_gpu_or_link_fails_the_trial(trial, monkeypatch, step, broken):
    def selftest(check, _machine, gpus, *_):
        return "wrong bytes" if {(check,), (check, gpus)} & broken else None

    monkeypatch.setattr(common, "probe", lambda: with_gpus(probe()))
    monkeypatch.setattr(health, "_run_selftest", selftest)
    outcome = trial()
    assert (outcome.code, outcome.states[step], outcome.states["weights"]) == (3, "failed", "not run")
    assert f"failed at `{step}`" in outcome.err and "wrong bytes" in outcome.err


def test_a_refusal_of_fp8_fails_the_trial_but_the_job_is_still_priced(trial, monkeypatch):
    plan = steps.plan_training
    monkeypatch.setattr(steps, "plan_training", lambda *given: plan(*given).model_copy(update={"precision": "fp8"}))
    outcome = trial()
    assert (outcome.code, outcome.states["fp8"], outcome.states["export"]) == (2, "failed", "passed")
    assert "failed at `fp8`" in outcome.err and outcome.report["job_hours"]


def test_a_drafter_that_sglang_cannot_serve_fails_the_trial(trial, serves):
    serves.behave({"DFLASH": {"crash": "no kernel image is available"}})
    outcome = trial()
    assert (outcome.code, outcome.states["export"], outcome.states["serve"]) == (1, "passed", "failed")
    assert "failed at `serve`" in outcome.err


def test_generation_and_training_are_each_tried_alone(trial, draftpod, toy, tmp_path, monkeypatch):
    assert list(trial(role="generate").states.items())[-1] == ("generate", "passed")
    answers = tmp_path / "answers"
    draftpod("generate", answers, model=toy(), prompts=tmp_path / "prompts.jsonl", limit=8, max_new_tokens=12)
    monkeypatch.setattr(steps, "TOKENIZED_TRAIN_HOURS", 1e-5)
    outcome = trial(prompts=None, data=answers)
    assert (outcome.code, outcome.states["generate"], list(outcome.report["rates"])) == (0, "skipped", ["train"])


def test_generation_is_measured_with_every_stream_on_the_targets_own_text(trial, tmp_path):
    with serving() as server:
        outcome = trial(role="generate", server_url=server.url, max_new_tokens=32, streams=16, measure_seconds=0.2)
    assert outcome.code == 0 and outcome.report["rates"]["generate"] > 0, outcome.err
    (small,) = (path for path in (tmp_path / "run/trials").iterdir() if path.is_dir())
    written = {token for row in stored_rows(small) for token in row["input_ids"]}
    load = [request for request in server.requests if request.get("stream")]
    assert len(load) > 16 and {token for request in load for token in request["input_ids"]} <= written
    assert all(one["sampling_params"]["ignore_eos"] and not one["sampling_params"]["stop_token_ids"] for one in load)
