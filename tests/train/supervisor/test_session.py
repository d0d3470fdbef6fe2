"""How far a run trains, which drafter it keeps, what it starts from, and what `eval` measures."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.files import find_model
from draftpod.model.pretrained_drafter import PretrainedDrafter
from draftpod.train.drafter.soft_labels import SoftLabels
from draftpod.train.protocol.acceptance import Acceptance
from draftpod.train.protocol.events import Stepped
from draftpod.train.supervisor import session
from draftpod.train.supervisor.timing import Timing
from draftpod.train.worker import loop
from tests.support.files import metrics, snapshot, write_prompts
from tests.support.training import target_shape
from tests.train.supervisor.conftest import RECIPE, SHAPE, progress_of

pytestmark = pytest.mark.usefixtures("workers_in_process")


def scripted(monkeypatch, *lengths):
    left = iter(lengths)
    figures = {"interval": None, "by_slot": [], "rows": 4, "blocks": 9}
    monkeypatch.setattr(Acceptance, "from_replays", lambda _: Acceptance(acceptance_length=next(left), **figures))


@pytest.mark.parametrize(
    ("sampling", "soft"), [({}, True), ({"presence_penalty": 1.5}, False), ({"repetition_penalty": 1.05}, False)]
)
def test_answers_written_under_a_penalty_are_their_own_labels(draftpod, toy, tmp_path, monkeypatch, sampling, soft):
    model = shutil.copytree(toy(), tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(sampling))
    prompts, calls, of = write_prompts(tmp_path, 8), [], SoftLabels.from_states
    assert draftpod("generate", tmp_path / "answers", model=model, prompts=prompts, max_new_tokens=8).code == 0
    monkeypatch.setattr(SoftLabels, "from_states", lambda *given: calls.append(1) or of(*given))
    outcome = draftpod("train", tmp_path / "run", data=tmp_path / "answers", epochs=1, **RECIPE | SHAPE)
    assert (outcome.code, bool(calls), "with a penalty" in outcome.err) == (0, soft, not soft)


def test_a_run_goes_on_in_another_precision_and_remembers_none(train, tmp_path):
    assert train(epochs=1, precision="fp16", **SHAPE).code == 0
    outcome = train(epochs=2)
    assert "precision fp32" in outcome.err and "resuming at step 3 of 6" in outcome.err
    assert (outcome.json["steps"], outcome.json["skipped_steps"]) == (6, 0)


def test_a_run_keeps_its_drafters_shape_when_the_defaults_change(train, tmp_path, monkeypatch):
    train(epochs=1, **SHAPE)
    config = (tmp_path / "run/drafter/config.json").read_text()
    monkeypatch.setattr(DrafterShape, "for_recipe", lambda shape, _: shape)
    scripted(monkeypatch, 3.0, 3.0, 3.0)
    assert train(epochs=2).json["acceptance_length"] == 3.0
    assert (tmp_path / "run/drafter/config.json").read_text() == config


def test_the_best_drafter_is_kept_and_measured_again_as_served(train, tmp_path, monkeypatch):
    exports, export = {}, loop.export_weights

    def remember(path, drafter):
        export(path, drafter)
        exports[path.stem] = path.read_bytes()

    monkeypatch.setattr(loop, "export_weights", remember)
    scripted(monkeypatch, 3.0, 1.5, 2.0, 1.9, 2.01)  # the first is of random weights, and the last of the export
    result = train(epochs=2, eval_steps=2, **SHAPE).json
    assert list(exports) == ["export-2", "export-4"]
    assert (tmp_path / "run/drafter/model.safetensors").read_bytes() == exports["export-4"]
    assert (result["acceptance_before"], result["acceptance_length"], result["steps"]) == (3.0, 2.01, 6)
    card = (tmp_path / "run/drafter/README.md").read_text()
    assert "after step 4 of 6" in card and "**2.010**" in card and "| 6 | 1.900 |" in card


def test_exports_that_the_store_has_not_taken_do_not_pile_up_and_the_last_is_made(train, tmp_path, monkeypatch):
    steps, export = [], loop.export_weights
    monkeypatch.setattr(loop, "export_weights", lambda path, drafter: (steps.append(path.stem), export(path, drafter)))
    scripted(monkeypatch, *range(1, 8))
    assert train(epochs=2, eval_steps=1, **SHAPE).json["acceptance_length"] == 7
    assert steps == ["export-1", "export-2", "export-6"]


def test_a_finished_run_whose_drafter_is_gone_exports_it_again(train, tmp_path):
    first, weights = train(epochs=2, **SHAPE).json, tmp_path / "run/drafter/model.safetensors"
    delivered = weights.read_bytes()
    shutil.rmtree(weights.parent)
    assert train().json == first and weights.read_bytes() == delivered


def test_a_run_cut_short_has_delivered_and_its_restart_remembers_what_to_beat(train, draftpod, tmp_path, monkeypatch):
    scripted(monkeypatch, 1.0, 2.0, 1.5)
    with monkeypatch.context() as patch:
        patch.setattr(session.TrainSession, "_with_kept_remeasured", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(epochs=2, eval_steps=3, **SHAPE)
    run = tmp_path / "run"
    delivered = (run / "drafter/model.safetensors").read_bytes()
    assert not (run / "done/train.json").exists() and "**2.000**" in (run / "drafter/README.md").read_text()
    scripted(monkeypatch, 1.5, 2.0)
    assert draftpod("train", run, json=True).json["acceptance_length"] == 2.0
    assert (run / "drafter/model.safetensors").read_bytes() == delivered
    assert [point.step for point in progress_of(run).curve] == [0, 3, 6]


def test_raising_epochs_continues_a_finished_run_with_a_schedule_of_its_own(train, draftpod, tmp_path):
    first, run = train(epochs=1, **SHAPE).json, tmp_path / "run"
    second = draftpod("train", run, epochs=3, json=True).json
    assert (first["steps"], second["steps"]) == (3, 9) and second["acceptance_before"] == first["acceptance_before"]
    steps = metrics(run, "stepped")
    assert [step["step"] for step in steps] == list(range(1, 10))
    assert [step["learning_rate"] for step in steps[3:]] == pytest.approx([0.01] * 4 + [0.008, 0.004])
    before = snapshot(run)
    assert draftpod("train", run, json=True).json == draftpod("train", run, epochs=3, json=True).json == second
    assert snapshot(run) == before


def test_raising_epochs_stretches_the_schedule_of_an_unfinished_run(train, tmp_path):
    train(epochs=1, **SHAPE)
    (tmp_path / "run/done/train.json").unlink()
    assert train(epochs=3).json["steps"] == 9
    rates = [step["learning_rate"] for step in metrics(tmp_path / "run", "stepped")]
    assert rates[3] == 0.01 and rates[6] == pytest.approx(0.0075)


def test_epochs_replace_the_hours_of_a_run_that_has_not_begun(train, answers, tmp_path):
    record = json.loads((shutil.copytree(answers, tmp_path / "run") / "run.json").read_text())
    record["train"]["settings"] = {"train_hours": 0.0001, "epochs": 6}
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    assert train(epochs=1, **SHAPE).json["steps"] == 3


def test_hours_become_a_number_of_steps_once(train, draftpod, tmp_path, monkeypatch):
    time_steps, run = session.time_steps, tmp_path / "run"

    def at_500_seconds_a_step(*arguments):
        steps = time_steps(*arguments).steps
        assert len(steps) == 10 and all(isinstance(step, Stepped) for step in steps)
        return Timing([step.model_copy(update={"seconds": 500}) for step in steps], None)

    assert "exclude each other" in train(train_hours=1, epochs=2).err
    monkeypatch.setattr(session, "time_steps", at_500_seconds_a_step)
    assert train(train_hours=1, **SHAPE).json["steps"] == 7
    monkeypatch.setattr(session, "time_steps", None)
    (run / "done/train.json").unlink()
    assert train(train_hours=1).json["steps"] == 7
    assert draftpod("train", run, epochs=4, json=True).json["steps"] == 12


@pytest.mark.parametrize("place", ["first", "first/drafter"], ids=["a run", "a folder"])
def test_init_starts_where_another_drafter_ended_and_takes_its_shape(train, draftpod, tmp_path, place):
    first = train("first", epochs=8, recipe="paper", **SHAPE).json
    second = train(init=tmp_path / place, epochs=1).json
    assert second["acceptance_before"] == first["acceptance_length"] > 1.1
    assert metrics(tmp_path / "run", "stepped")[0]["loss"] < 0.8 * metrics(tmp_path / "first", "stepped")[0]["loss"]
    config = json.loads((tmp_path / "run/drafter/config.json").read_text())
    assert (config["architectures"], config["block_size"], config["num_hidden_layers"]) == (["DFlash2DraftModel"], 4, 1)
    shutil.rmtree(tmp_path / "first")
    assert draftpod("train", tmp_path / "run", epochs=2, json=True).json["steps"] == 6
    assert train(epochs=3, init="/elsewhere").code == 0
    assert f"| Started from | `{tmp_path / place}` |" in (tmp_path / "run/drafter/README.md").read_text()


def test_init_refuses_a_drafter_that_does_not_fit(train, draftpod, toy, answers, tmp_path):
    train("first", epochs=1, **SHAPE)
    drafter = tmp_path / "first/drafter"
    assert "--draft-layers is 2, but" in train(init=drafter, draft_layers=2).err
    assert "There is no drafter" in train(init=answers).err
    assert "this run began without it" in train("first", init=drafter, epochs=2).err
    assert "Set --holdout 4" in train(init=drafter, holdout=5).err
    assert "The drafter" in train(init=drafter / "config.json").err
    prompts = write_prompts(tmp_path, 3)
    tensors = load_file(drafter / "model.safetensors")
    for changed, cause in ({"model.fc.weight": tensors.pop("fc.weight")}, "holds model.fc"), ({}, "lack fc.weight"):
        save_file(tensors | changed, drafter / "model.safetensors")
        outcome = train(init=drafter)
        assert outcome.code == 2 and cause in outcome.err
    (drafter / "model.safetensors").unlink()
    assert "has no weights" in draftpod("run", tmp_path / "run", model=toy(), prompts=prompts, init=drafter).err
    assert not (tmp_path / "run").exists()


def test_a_drafter_is_compared_with_a_hub_target_by_name(train, toy, tmp_path):
    train(epochs=1, **SHAPE)
    path, on_hub = tmp_path / "run/drafter/config.json", replace(find_model(str(toy())), name="acme/model")
    note = {"draftpod_target": {"name": "acme/model", "revision": "an older one"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | note))
    for model in on_hub, find_model(str(toy())):
        assert PretrainedDrafter.find(str(path.parent), model, target_shape(toy())).origin == "made for acme/model"
    tuned = replace(on_hub, name="acme/tuned")
    assert "another target" in PretrainedDrafter.find(str(path.parent), tuned, target_shape(toy())).origin


def test_eval_takes_any_drafter_and_any_prompts(train, draftpod, toy, tmp_path, tmp_path_factory):
    ours, theirs = train(epochs=8, **SHAPE).json, train("other", epochs=1, recipe="paper", block_size=3).json
    run, before = tmp_path / "run", snapshot(tmp_path)
    other = draftpod("eval", run, drafter=tmp_path / "other", json=True).json
    assert other["acceptance_length"] == theirs["acceptance_length"] != ours["acceptance_length"]
    assert len(other["by_slot"]) == 2

    prompts = write_prompts(tmp_path_factory.mktemp("others"), 12)
    alone = draftpod("eval", model=toy(), drafter=run / "drafter", prompts=prompts, max_new_tokens=16, json=True).json
    low, high = alone["interval"]
    assert alone["rows"] == 12 and low < alone["acceptance_length"] < high
    assert snapshot(tmp_path) == before


def test_eval_drafts_at_another_block_size_as_init_would(train, draftpod, tmp_path):
    own = train(epochs=8, **SHAPE).json["acceptance_length"]
    shorter = draftpod("eval", tmp_path / "run", served_block_size=2, json=True).json
    expected = train("other", epochs=1, init=tmp_path / "run", block_size=2).json["acceptance_before"]
    assert len(shorter["by_slot"]) == 1
    assert shorter["acceptance_length"] == pytest.approx(expected) != own


def test_eval_leaves_out_the_rows_that_the_drafter_was_trained_on(train, draftpod, answers, tmp_path):
    ours = train(epochs=4, **SHAPE).json
    on_answers = draftpod("eval", answers, drafter=tmp_path / "run", json=True).json
    assert (on_answers["rows"], on_answers["acceptance_length"]) == (4, ours["acceptance_length"])
    train("all", epochs=1, holdout=0, **SHAPE)
    assert "trained on all these rows" in draftpod("eval", tmp_path / "run", drafter=tmp_path / "all").err


@pytest.mark.parametrize("borrows", [False, True], ids=["its own answers", "another run's"])
def test_eval_answers_as_the_run_did_and_knows_its_prompts(draftpod, answers, tmp_path, monkeypatch, borrows):
    run, own = tmp_path / "run", answers.parent / "prompts.jsonl"
    if not borrows:
        shutil.copytree(answers, run)
    draftpod("train", run, epochs=1, **RECIPE | SHAPE, **{"data": answers} if borrows else {})
    outcome = draftpod("eval", run, prompts=own, limit=2, json=True)
    assert outcome.json["rows"] == 4 and "--limit, --prompts would apply only" in outcome.err
    monkeypatch.setenv("DRAFTPOD_DATA", str(answers))
    monkeypatch.setenv("DRAFTPOD_INIT", "/gone")
    outcome = draftpod("eval", run, prompts=write_prompts(tmp_path, 9), limit=5, json=True)
    assert outcome.json["rows"] == 5 and "up to 16 new tokens" in outcome.err


def test_eval_replays_the_sampling_of_the_answers_for_any_drafter_with_a_selector(draftpod, toy, tmp_path):
    answers, run = tmp_path / "answers", tmp_path / "run"
    prompts = write_prompts(tmp_path, 16)
    assert draftpod("generate", answers, model=toy(), prompts=prompts, max_new_tokens=8, temperature=0.5).code == 0
    trained = draftpod("train", run, data=answers, epochs=2, **RECIPE | SHAPE).json
    measured = draftpod("eval", run, pack_tokens=400, json=True).json
    assert measured["acceptance_length"] == pytest.approx(trained["acceptance_length"], rel=1e-6)
    assert measured["sampling"]["temperature"] == 0.5
    whole_blocks = measured["by_slot"][-1] * measured["blocks"]
    assert whole_blocks != pytest.approx(round(whole_blocks), abs=1e-3)  # an expectation, where argmax would count

    by_paper = draftpod("train", tmp_path / "paper", data=answers, init=run, recipe="paper", epochs=1, **RECIPE).json
    assert by_paper["acceptance_before"] == pytest.approx(trained["acceptance_length"], rel=1e-6)

    (tmp_path / "others").mkdir()
    greedy = draftpod("eval", run, prompts=write_prompts(tmp_path / "others", 3), temperature=0, json=True).json
    assert greedy["sampling"]["temperature"] == 0
