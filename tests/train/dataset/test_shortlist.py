"""Which logits a step computes."""

import numpy as np
import pytest

from draftpod.train.dataset.batches import batches
from draftpod.train.dataset.corpus import Corpus
from draftpod.train.dataset.shortlist import Shortlist
from tests.support.training import make_job, row


def test_over_its_offsets_a_shortlist_gives_the_whole_vocabularys_denominator():
    rng = np.random.default_rng(0)
    exps = np.exp(rng.normal(size=1000))
    is_needed = rng.random(1000) < 0.05
    others = int((~is_needed).sum())
    shortlists = [Shortlist.draw(is_needed, 128, (index + 0.5) / others) for index in range(others)]
    assert all(len(one.tokens) == 128 and is_needed[one.tokens].sum() == is_needed.sum() for one in shortlists)
    assert np.mean([exps[one.tokens] @ np.exp(one.logit_bias) for one in shortlists]) == pytest.approx(exps.sum())


def test_a_step_with_too_many_different_labels_takes_the_whole_vocabulary():
    assert Shortlist.draw(np.arange(1000) < 120, 128, 0.5) is None


def test_a_steps_shortlist_holds_its_labels_however_it_is_packed_or_resumed(toy, tmp_path):
    job = make_job(tmp_path, toy(), [row(30, seed=seed) for seed in range(8)])
    job = job.model_copy(update={"drafter": job.drafter.model_copy(update={"vocab_size": 50_000})})
    resumed = job.model_copy(update={"first_step": 1, "plan": job.plan.model_copy(update={"pack_tokens": 30})})
    first, second, *_ = batches(job, Corpus(job.corpus))
    again = next(batches(resumed, Corpus(job.corpus)))
    expected = second.packs[0].shortlist.tokens
    assert len(again.packs) == 4 and all(np.array_equal(pack.shortlist.tokens, expected) for pack in again.packs)
    assert all(np.isin(one.example.answer_tokens, expected).all() for pack in again.packs for one in pack.rows)
    assert not np.array_equal(first.packs[0].shortlist.tokens, expected)
