"""`launch --budget`, a launch that makes a run grow, and one that goes on past an old cap."""

import json

import pytest

from draftpod.data.prompts import Prompts
from draftpod.data.readers.sources import Source
from draftpod.fleet.launch import launch_plan
from draftpod.fleet.pricing.answer_length import answers_key
from draftpod.model.files import find_model
from draftpod.run.record import Run
from draftpod.run.trial import TrialReport, TrialStep
from draftpod.settings import Settings
from tests.fleet.launch.test_money import killed_after
from tests.fleet.stand_ins.world import FINISHED, PROMPTS, RUN
from tests.support.files import write_prompts

SOURCE_ROWS = 20_000
RELEASE = 20 / 12  # dollars, for five minutes that a provider may take to end the pod


@pytest.fixture
def sized(launch, world, tmp_path, monkeypatch):
    world.offer("vast", "good")
    world.objects[PROMPTS] = write_prompts(tmp_path, SOURCE_ROWS).read_bytes()
    monkeypatch.setattr(launch_plan, "check_job", lambda *_, **__: None)  # the pods' answers are not rows
    return lambda **settings: launch(**{"tokens": None, "epochs": None} | settings)


def given(pod):
    return int(pod.variables["DRAFTPOD_LIMIT"]), int(pod.variables["DRAFTPOD_EPOCHS"])


def tokens_of(stage, plan):
    return int(next(line for line in plan if line.startswith(stage)).split()[1].replace(",", ""))


def store_as_a_pod_would(world, model, limit, epochs, tmp_path, **training):
    fingerprint = Prompts.open(Source(PROMPTS), Settings(limit=limit), tmp_path, None, None).fingerprint
    generate = {"settings": {"limit": limit, "prompts": PROMPTS}, "identity": {"input": fingerprint}}
    train = {"settings": {"epochs": epochs} | training, "identity": {"data": "rows"}}
    world.put(
        "run.json",
        json.dumps({"model": find_model(str(model)).record.model_dump(), "generate": generate, "train": train}),
    )
    world.worked = 0


def test_a_budget_sizes_the_job_and_a_higher_one_grows_it(sized, world, model, tmp_path):
    planned = sized(budget=16, dry_run=True, json=True).json
    assert planned["cap"] == 16 and planned["offer"]["dollars"] == pytest.approx(0.8 * 16 - RELEASE, rel=0.1)
    assert sized(budget=16, json=True).json["state"] == "done"
    limit, epochs = given(world.rented[0])
    assert 100 < limit < SOURCE_ROWS / 3 and f"{limit:,} of 20,000 prompts" in planned["plan"][0]
    assert "DRAFTPOD_BUDGET" not in world.rented[0].variables

    store_as_a_pod_would(world, model, limit, epochs, tmp_path)
    assert "already finished" in sized(budget=16).err
    before = dict(world.objects)
    planned = sized(budget=32, dry_run=True, json=True).json
    assert planned["offer"]["dollars"] == pytest.approx(0.8 * (32 - planned["spent"]) - RELEASE, rel=0.1)
    assert world.objects == before
    records = []
    world.after(100, lambda: records.append(Run(RUN).record.generate))
    assert sized(budget=32, json=True).json["pods"] == 2
    grown_limit, same_epochs = given(world.rented[1])
    assert grown_limit > 2 * limit and same_epochs == epochs
    assert (records[0].settings["limit"], records[0].earlier[0]["limit"]) == (grown_limit, limit)


def test_a_budget_beyond_the_prompts_buys_at_most_four_epochs_and_a_tiny_one_is_refused(sized, world):
    assert "20,000 of 20,000 prompts, 4 epochs" in sized(budget=10**5, dry_run=True).err
    assert "500 of 500 prompts, 2 epochs" in sized(budget=10**5, limit=500, epochs=2, dry_run=True).err
    refused = sized(budget=3)
    assert refused.code == 2 and "buys too little" in refused.err and not world.rented


def test_a_launch_that_comes_back_keeps_the_size(sized, world):
    world.vast.machines[0].kind = "dies"
    world.offer("vast", "good")
    killed_after(200, sized, world, budget=60)
    assert sized(json=True).json["pods"] == 2
    assert given(world.rented[0]) == given(world.rented[1])


def test_a_run_that_ended_for_its_cap_goes_on_under_a_higher_one(launch, sized, world):
    launch(max_cost=20)
    world.put("done/train.json", json.dumps(json.loads(FINISHED["done/train.json"]) | {"ended_early": "deadline"}))
    world.worked = 0
    again = launch()
    assert "already finished" in again.err and "higher --max-cost" in again.out
    assert launch(max_cost=200, json=True).json["pods"] == 2


def test_a_higher_budget_buys_epochs_once_the_prompts_have_run_out(sized, world, model, tmp_path):
    sized(budget=16, epochs=2)
    store_as_a_pod_would(world, model, *given(world.rented[0]), tmp_path)
    world.vast.machines[0].kind = "dies"
    killed_after(200, sized, world, budget=10**5)
    world.offer("vast", "good")
    assert sized(budget=10**5, json=True).json["pods"] == 3
    assert given(world.rented[1]) == (SOURCE_ROWS, 4) and world.rented[2].variables["DRAFTPOD_EPOCHS"] == "4"


def test_a_higher_budget_grows_the_run_whatever_its_cap_and_not_behind_a_live_pod(sized, world, model, tmp_path):
    killed_after(200, sized, world, budget=16, max_cost=100)
    refused = sized(budget=32, max_cost=100)
    assert refused.code == 2 and "sized to $16.00" in refused.err
    sized(budget=16, max_cost=100)
    store_as_a_pod_would(world, model, *given(world.rented[0]), tmp_path)
    assert sized(budget=32, json=True).json["pods"] == 2
    assert given(world.rented[1])[0] > given(world.rented[0])[0]


def test_a_trials_budget_does_not_size_a_job_that_has_none(sized, world):
    assert sized(budget=16, trial=True).code == 0
    assert sized(max_cost=10**4).code == 0 and "DRAFTPOD_LIMIT" not in world.rented[1].variables


def test_a_job_is_sized_by_the_answers_that_its_trial_or_its_pilot_measured(sized, world, model, tmp_path):
    def planned(**settings):
        return " ".join(sized(dry_run=True, json=True, **settings).json["plan"])

    key = answers_key(find_model(str(model)), Settings())
    report = TrialReport(steps=[TrialStep(name="generate")], answer_tokens=300, answers_key=key)
    world.put("trials/vast-1.json", report.model_dump_json())
    assert "answers of about 300 tokens" in planned()
    assert "answers of about 1,000 tokens" in planned(max_new_tokens=2000)
    sized(budget=16)
    limit, epochs = given(world.rented[0])
    assert epochs == 2
    store_as_a_pod_would(world, model, limit, epochs, tmp_path)
    world.put("checkpoints/course.json", json.dumps({"steps": 10, "mean_answer": 10**6}))
    world.put("checkpoints/step-00000010/manifest.json", "{}")
    assert "answers of about 4,096 tokens" in planned(budget=200)


def test_a_growth_pays_for_the_steps_that_an_early_end_left_out(sized, world, model, tmp_path):
    def training_tokens(last_step):
        wind_down = {"planned_steps": 100, "reason": "request"}
        world.put("checkpoints/course.json", json.dumps({"steps": last_step, "wind_down": wind_down}))
        world.put(f"checkpoints/step-{last_step:08}/manifest.json", "{}")
        plan = sized(limit=2000, max_cost=10**4, dry_run=True, json=True).json["plan"]
        return tokens_of("train", plan)

    sized(limit=1000)
    store_as_a_pod_would(world, model, 1000, 2, tmp_path)
    epochs_after_whole_pilot = 2 * 0.5 + 0.25 * 0.5
    assert training_tokens(20) / training_tokens(100) == pytest.approx(2 * 0.9 / epochs_after_whole_pilot, rel=0.01)


def test_a_higher_budget_pays_for_the_rows_that_a_growth_replays(sized, world, model, tmp_path):
    def left_over(budget):
        planned = sized(budget=budget, dry_run=True, json=True).json
        return 0.8 * (budget - planned["spent"]) - planned["offer"]["dollars"]

    sized(budget=16)
    store_as_a_pod_would(world, model, *given(world.rented[0]), tmp_path)
    world.put("checkpoints/course.json", json.dumps({"steps": 10}))
    world.put("checkpoints/step-00000010/manifest.json", "{}")
    assert left_over(18) == pytest.approx(left_over(32), abs=0.01)  # the first replays fewer rows


@pytest.mark.parametrize(("timed_epochs", "asked", "added_epochs"), [(1, None, 0.5), (4, None, 2), (1, 3, 2.5)])
def test_a_timed_runs_growth_is_priced_at_the_epochs_that_it_trains(
    sized, world, model, tmp_path, timed_epochs, asked, added_epochs
):
    sized(limit=1000)
    store_as_a_pod_would(world, model, 1000, timed_epochs, tmp_path, train_hours=1)
    world.put("checkpoints/course.json", json.dumps({"steps": 10}))
    world.put("checkpoints/step-00000010/manifest.json", "{}")
    plan = sized(limit=2000, epochs=asked, max_cost=10**4, dry_run=True, json=True).json["plan"]
    generated, trained = (tokens_of(stage, plan) for stage in ("generate", "train"))
    assert trained / (2 * generated) == pytest.approx(added_epochs, rel=0.05)  # it generates half of the rows


def test_a_pilot_that_finished_while_nobody_followed_it_grows_at_the_next_launch(sized, world, model, tmp_path):
    killed_after(200, sized, world, budget=16)
    world.pass_time(24 * 3600)
    store_as_a_pod_would(world, model, *given(world.rented[0]), tmp_path)
    before = dict(world.objects)
    assert sized(budget=32, dry_run=True, json=True).json["offer"] and world.objects == before
    result = sized(budget=32, json=True).json
    assert (result["pods"], world.causes) == (2, ["done", "done"]) and world.bill <= result["spent"] <= 32
    assert given(world.rented[1])[0] > given(world.rented[0])[0]
