"""A run grows when its --limit is raised or prompts are added: it answers the new ones, and trains on."""

import json
import shutil
from collections import Counter
from contextlib import closing

import pytest

from draftpod.data.prompts import Prompts
from draftpod.data.readers.sources import Source
from draftpod.fleet.pricing.answer_length import measured_answer
from draftpod.model.files import find_model
from draftpod.run.completion import last_checkpoint_step
from draftpod.run.record import Run
from draftpod.settings import Settings
from draftpod.train.supervisor import attempts
from draftpod.train.worker import loop
from tests.support.files import metrics, snapshot, stored_rows, write_jsonl, write_prompts
from tests.support.training import work_in_lockstep
from tests.train.test_released_runs import MOVED, STORED

pytestmark = pytest.mark.usefixtures("workers_in_process")
SMALL = {"max_new_tokens": 4, "batch_size": 4, "block_size": 2, "draft_layers": 1, "holdout": 2, "epochs": 2}


@pytest.fixture
def seen(monkeypatch):
    """The keys of the rows of each step, and of each evaluation."""
    seen = {"steps": {}, "held_out": []}
    step, evaluate = loop.TrainLoop._step, loop.TrainLoop.evaluate

    def keys(batch):
        return {row.example.key for pack in batch.packs for row in pack.rows}

    def note_step(self, batch, *rest):
        seen["steps"][batch.step] = keys(batch)
        return step(self, batch, *rest)

    def note_evaluation(self, batch, **options):
        seen["held_out"].append(keys(batch))
        return evaluate(self, batch, **options)

    monkeypatch.setattr(loop.TrainLoop, "_step", note_step)
    monkeypatch.setattr(loop.TrainLoop, "evaluate", note_evaluation)
    return seen


def test_a_run_grows_by_its_limit_and_by_added_prompts(draftpod, toy, tmp_path, seen):
    run = tmp_path / "run"
    pilot = draftpod("run", run, model=toy(), prompts=write_prompts(tmp_path, 31), limit=10, json=True, **SMALL).json
    answered, first_held_out = snapshot(run / "data"), seen["held_out"][-1]
    assert pilot["steps"] == 4

    assert (
        draftpod("run", run, limit=100, json=True).json["steps"] == 15
    )  # 42 more rows: twice the 20 new, and a quarter of the 8 old
    assert answered.items() < snapshot(run / "data").items() and len(stored_rows(run)) == 31
    old_rows = set().union(*(seen["steps"][step] for step in range(4)))
    catching_up = Counter(key for step in range(4, 9) for key in seen["steps"][step])
    assert len(catching_up) == catching_up.total() == 20 and not old_rows & set(catching_up)
    assert old_rows & set().union(*(seen["steps"][step] for step in range(9, 15)))
    assert first_held_out < seen["held_out"][-1]

    assert draftpod("run", run, prompts=write_prompts(tmp_path, 35), json=True).json["steps"] == 18
    assert [step["step"] for step in metrics(run, "stepped")] == list(range(1, 19))
    assert not set().union(*seen["held_out"]) & set().union(*seen["steps"].values())
    held_out = seen["held_out"][-1]
    assert draftpod("eval", run, json=True).json["rows"] == len(held_out) == 3

    before = snapshot(run)
    assert "already finished" in draftpod("run", run, prompts=tmp_path / "prompts.jsonl", limit=200).err
    assert "began with 100" in draftpod("run", run, limit=10).err
    assert "add prompts after those" in draftpod("run", run, prompts=write_prompts(tmp_path, 33)).err
    assert snapshot(run) == before

    assert draftpod("train", tmp_path / "other", data=run, init=run, epochs=1, holdout=2).code == 0
    assert seen["held_out"][-1] == held_out


def test_shards_grow_a_run_and_a_kill_while_training_takes_the_rows_changes_nothing(
    draftpod, toy, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    assert draftpod("run", run, model=toy(), prompts=write_prompts(tmp_path, 20), limit=10, **SMALL).code == 0
    assert draftpod("generate", run, limit=20, shard="1/2").code == 0
    assert "is unfinished" in draftpod("train", run).err
    assert draftpod("generate", run, limit=20, shard="2/2", json=True).json["prompts"] == 20
    assert draftpod("status", run, json=True).json["state"] != "done"
    unbroken = shutil.copytree(run, tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            draftpod("train", run)
    assert draftpod("train", run, json=True).json == draftpod("train", unbroken, json=True).json
    last = "checkpoints/step-00000010/model.safetensors"
    assert (run / last).read_bytes() == (unbroken / last).read_bytes()


def test_a_growth_that_raises_the_batch_size_resumes_exactly(draftpod, toy, tmp_path, monkeypatch):
    monkeypatch.setattr("draftpod.settings.run.BATCH_SIZE_BY_ROWS", {0: 2, 20: 4})
    run = tmp_path / "run"
    small = {name: value for name, value in SMALL.items() if name != "batch_size"}
    assert draftpod("run", run, model=toy(), prompts=write_prompts(tmp_path, 31), limit=10, **small).code == 0
    assert draftpod("generate", run, limit=31).code == 0
    assert measured_answer(Run(str(run)), find_model(str(toy())), Settings()) == SMALL["max_new_tokens"]
    unbroken = shutil.copytree(run, tmp_path / "unbroken")
    assert draftpod("train", unbroken, checkpoint_minutes=0, json=True).json["steps"] == 8 + 11

    step = loop.TrainLoop._step
    with monkeypatch.context() as patch:
        patch.setattr(attempts, "launch_workers", lambda job, *_: closing(work_in_lockstep(job)))
        patch.setattr(
            loop.TrainLoop, "_step", lambda self, batch, *rest: step(self, batch, *rest) or 1 / (batch.step - 12)
        )
        with pytest.raises(ZeroDivisionError):
            draftpod("train", run, checkpoint_minutes=0)
    assert 8 < last_checkpoint_step(Run(str(run))) <= 12 and draftpod("train", run).code == 0
    last = "checkpoints/step-00000019/model.safetensors"
    assert (run / last).read_bytes() == (unbroken / last).read_bytes()


def test_a_run_of_the_first_release_grows(draftpod, tmp_path):
    run = shutil.copytree(STORED / "finished", tmp_path / "run")
    rows = [json.loads(line) for line in MOVED["prompts"].read_text().splitlines()]
    prompts = write_jsonl(tmp_path / "more.jsonl", [*rows, *({"prompt": f"Count to {n}."} for n in range(2))])
    assert draftpod("run", run, model=MOVED["model"], prompts=prompts, json=True).json["steps"] > 24
    assert len({row["id"] for row in stored_rows(run)}) == len(rows) + 2


def test_added_rows_change_nothing_about_the_earlier_ones(tmp_path):
    def chat(*texts):
        roles = ["user", "assistant"] * len(texts)
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]

    def read(rows):
        source = Source(str(write_jsonl(tmp_path / "prompts.jsonl", rows)))
        prompts = Prompts.open(source, Settings(temperature=0), tmp_path, run, model=None)
        return [(conversation.id, conversation.first_turn) for conversation in prompts]

    run = Run(str(tmp_path / "run"))
    first = [{"id": "a", "messages": chat("Hi")}, {"messages": chat("Why?")}]
    added = [
        {"id": "a", "messages": chat("Hi", "Hello", "Go on")},
        {"id": "row-2", "messages": chat("How?")},
        {"id": "b", "messages": chat("Why?")},
    ]
    assert read(first) == [("a", 0), ("row-2", 0)]
    assert read(first + added) == read(first + added) == [("a", 0), ("row-2", 0), ("row-3", 1), ("row-4", 0)]
