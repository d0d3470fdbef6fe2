"""Whole jobs of one process."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from draftpod.errors import UserError
from draftpod.train.dataset.batches import anchor_everywhere
from draftpod.train.dataset.corpus import Example
from draftpod.train.protocol.checkpoint_format import COUNTERS, FILES, Counters
from draftpod.train.protocol.events import Exported, Finished, Saved, Stepped
from draftpod.train.target.probs import TargetDistribution
from draftpod.train.target.reference import PlainTarget
from draftpod.train.worker import loop
from draftpod.train.worker.checkpoint_io import load_weights
from draftpod.train.worker.evaluation import accept_probs
from draftpod.train.worker.metrics import MAX_SKIPS_IN_A_ROW
from draftpod.train.worker.optimizer import INITIAL_LOSS_SCALE
from tests.support.oracle import decode, export, load_oracle
from tests.support.training import (
    make_job,
    of_kind,
    pack,
    plain_drafter_step,
    plain_target,
    replayed,
    row,
    target_shape,
    work,
)

ROWS = [row(length) for length in range(10, 34, 2)]


@pytest.mark.parametrize(
    ("recipe", "steps", "learned"),
    [("paper", 120, True), ("paper", 14, False), ("draftpod", 120, True), ("draftpod", 5, False)],
)
def test_the_dflash_package_accepts_what_was_learned_and_the_replay_agrees(toy, tmp_path, recipe, steps, learned):
    whole, prompt = transformers.AutoModelForCausalLM.from_pretrained(toy("llama")), [1, 40, 41, 42, 43]
    tokens = whole.generate(torch.tensor([prompt]), max_new_tokens=33, do_sample=False, eos_token_id=None)[0].tolist()
    one = anchor_everywhere(Example((0, 0), np.array(tokens, dtype=np.int32), len(prompt)))
    job = make_job(tmp_path / "job", toy("llama"), [one], recipe=recipe, epochs=steps, learning_rate=0.01)
    (exported,) = of_kind(work(job), Exported)

    target = plain_target(toy("llama"))
    drafter_step = plain_drafter_step(target, job.drafter)
    drafter_step.drafter.load_state_dict(load_file(exported.weights))
    oracle = load_oracle(export(tmp_path / "drafter", drafter_step.drafter, target_shape(toy("llama"))))
    decoded, gains = decode(oracle, whole, prompt, 33)
    assert decoded == tokens
    assert gains == [4] * 8 if learned else 8 < len(gains) < 32
    probs = accept_probs(drafter_step, TargetDistribution(drafter_step.head, job.sampling), one, target(pack(one)))
    assert replayed(pack(one), probs) == (sum(gains), len(gains))


def test_six_steps_equal_three_a_restart_and_three(toy, tmp_path, monkeypatch):
    job = make_job(tmp_path / "job", toy(), ROWS, epochs=2, batch_size=4)
    save_checkpoint = loop.save_checkpoint

    def save_aside(folder, *state):
        save_checkpoint(tmp_path / folder.name, *state)
        job.save_request.touch()

    with monkeypatch.context() as patch:
        patch.setattr(loop, "save_checkpoint", save_aside)
        job.save_request.touch()
        unbroken = of_kind(work(job), Stepped)
    job.save_request.unlink()
    events = work(job.model_copy(update={"first_step": 3, "start_from": tmp_path / "checkpoint-3"}))
    assert [(step.step, step.loss) for step in of_kind(events, Stepped)] == [(s.step, s.loss) for s in unbroken[3:]]
    for name in FILES:
        assert (of_kind(events, Saved)[0].folder / name).read_bytes() == (tmp_path / "checkpoint-6" / name).read_bytes()


def weights_after(job):
    return load_file(of_kind(work(job), Saved)[0].folder / "model.safetensors")


def test_a_warm_start_keeps_the_scale_of_each_channel(toy, tmp_path):
    first, second = (make_job(tmp_path / name, toy(), ROWS[:1], epochs=1, learning_rate=1e-9) for name in "ab")
    given = weights_after(first)["fc.weight"]
    kept = weights_after(second.model_copy(update={"start_from": first.folder / "checkpoint-1"}))["fc.weight"]
    assert given.std(0).max() > 3 * given.std(0).min()  # balanced, where all were drawn alike
    torch.testing.assert_close(kept, given)


def poison(monkeypatch, is_bad):
    calls, states_of = itertools.count(1), PlainTarget.__call__
    monkeypatch.setattr(
        PlainTarget, "__call__", lambda *arguments: states_of(*arguments) * (torch.nan if is_bad(next(calls)) else 1)
    )


def test_a_step_that_is_not_finite_is_skipped_and_counted(toy, tmp_path, monkeypatch):
    poison(monkeypatch, lambda call: call in (2, 5))
    events = work(make_job(tmp_path, toy(), ROWS[:6], epochs=1, batch_size=1))
    assert [step.step for step in of_kind(events, Stepped) if step.loss is None] == [2, 5]
    assert of_kind(events, Finished)[0].skipped_steps == 2
    for name in set(FILES) - {COUNTERS}:
        assert all(tensor.isfinite().all() for tensor in load_file(of_kind(events, Saved)[0].folder / name).values())


def test_many_such_steps_in_a_row_stop_the_run(toy, tmp_path, monkeypatch):
    poison(monkeypatch, lambda call: call > 1)
    with pytest.raises(UserError, match=f"not finite for {MAX_SKIPS_IN_A_ROW} steps in a row"):
        work(make_job(tmp_path, toy(), ROWS, epochs=2, batch_size=1))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_precisions_follow_fp32_and_keep_fp32_masters(toy, tmp_path, precision):
    wide = work(make_job(tmp_path / "wide", toy(), ROWS, epochs=1, batch_size=4))
    narrow = work(make_job(tmp_path / "narrow", toy(), ROWS, epochs=1, batch_size=4, precision=precision))
    for ours, theirs in zip(of_kind(narrow, Stepped), of_kind(wide, Stepped), strict=True):
        assert ours.loss != theirs.loss
        assert ours.loss == pytest.approx(theirs.loss, rel=1e-3)
        assert ours.gradient_norm == pytest.approx(theirs.gradient_norm, rel=0.05)  # LK's gradient has jumps
    master = load_file(of_kind(narrow, Saved)[0].folder / "model.safetensors")["fc.weight"]
    assert master.dtype == torch.float32
    assert not torch.equal(master, master.half().float())


def test_an_fp16_overflow_halves_the_loss_scale_until_steps_go_through(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("draftpod.train.worker.optimizer.INITIAL_LOSS_SCALE", 2.0**16)
    events = work(make_job(tmp_path, toy(), ROWS, epochs=2, batch_size=1, precision="fp16"))
    counters = Counters.model_validate_json((of_kind(events, Saved)[0].folder / COUNTERS).read_bytes())
    assert counters.skips > 0 and counters.updates > 0
    assert counters.loss_scale == 2.0 ** (16 - counters.skips) >= INITIAL_LOSS_SCALE


def test_another_drafters_weights_are_refused(toy, tmp_path):
    job = make_job(tmp_path, toy(), ROWS[:1], epochs=1)
    (saved,) = of_kind(work(job), Saved)
    other = plain_drafter_step(plain_target(toy()), job.drafter.model_copy(update={"intermediate_size": 32})).drafter
    with pytest.raises(UserError, match="wrong shape"):
        load_weights(saved.folder, other)
