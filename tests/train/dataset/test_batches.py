"""Rows and anchors follow from the seed, the epoch and the row, and from nothing else."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from draftpod.errors import UserError
from draftpod.settings import RecipeSettings
from draftpod.train.dataset.batches import anchor_at_random, anchor_evenly, anchor_everywhere, batches, loss_weight
from draftpod.train.dataset.corpus import Corpus, Example
from draftpod.train.recipe import learning_rate, slot_weights
from tests.support.training import (
    accepting,
    corpus_of,
    drafter_shape,
    make_job,
    pack,
    plain_drafter_step,
    plain_target,
    replayed,
    row,
)

ROWS = [row(length) for length in range(5, 100, 7)]


@pytest.fixture
def steps(toy, tmp_path_factory):
    """For each step, the anchors of each of its rows, by the row's length."""

    def of(rows=ROWS, first_step=0, **settings):
        settings = {"epochs": 2, "batch_size": 4, "anchors": 10} | settings
        job = make_job(tmp_path_factory.mktemp("job"), toy(), rows, **settings)
        all_batches = list(batches(job.model_copy(update={"first_step": first_step}), Corpus(job.corpus)))
        assert all(len(one) <= job.plan.pack_tokens for batch in all_batches for one in batch.packs)
        return [{len(row): row.anchors.tolist() for one in batch.packs for row in one.rows} for batch in all_batches]

    return of


def test_a_rows_anchors_are_the_same_packed_or_alone(steps):
    packed, alone = steps(epochs=1, batch_size=len(ROWS), pack_tokens=4096), steps(epochs=1, batch_size=1)
    assert packed == [{length: anchors for step in alone for length, anchors in step.items()}]
    for length, anchors in packed[0].items():
        assert len(set(anchors)) == min(10, length - 3)
        assert min(anchors) >= 2 and max(anchors) <= length - 2


def test_steps_do_not_depend_on_the_layout_the_stored_order_or_a_restart(steps):
    expected = steps()
    assert steps(target_gpus="0,1,2", drafter_gpus="3,4", pack_tokens=200) == expected
    assert steps(rows=ROWS[::-1]) == expected
    assert steps(first_step=5) == expected[5:]
    assert steps(seed=1) != expected


def test_each_epoch_takes_every_row_once_in_a_new_order_with_new_anchors(steps):
    all_steps = steps()
    first, second = all_steps[:4], all_steps[4:]
    for epoch in first, second:
        assert Counter(length for step in epoch for length in step) == Counter(map(len, ROWS))
    assert first[0].keys() != second[0].keys()
    assert [step[96] for step in first if 96 in step] != [step[96] for step in second if 96 in step]


def test_a_conversation_is_held_out_whole_and_is_never_trained_on(tmp_path):
    ids = [f"c{number}" for number in range(40)]
    part = pa.table(
        {"id": ids * 2, "turn": [0] * 40 + [1] * 40, "input_ids": [[5] * 9] * 80, "prompt_length": [3] * 80}
    )
    corpus, _ = Corpus.build(tmp_path / "corpus", [part], 320, 100, holdout=6)
    held_out, trained = ({corpus[number].key[0] for number in rows} for rows in (corpus.held_out, corpus.training))
    assert (len(corpus.held_out), len(held_out), len(trained)) == (12, 6, 34)
    assert held_out.isdisjoint(trained)


def test_long_rows_are_cut_and_rows_with_nothing_to_learn_are_left_out(tmp_path):
    rows = [row(50), row(10), row(40, prompt_length=30), row(6, prompt_length=5)]
    corpus = corpus_of(tmp_path / "corpus", [one.example for one in rows], max_length=20)
    kept = sorted((corpus[number].tokens.tolist() for number in corpus.training), key=len)
    assert kept == [rows[1].example.tokens.tolist(), rows[0].example.tokens[:20].tolist()]


def test_ids_outside_the_vocabulary_are_refused(tmp_path):
    example = row(9).example
    example.tokens[4] = 320
    with pytest.raises(UserError, match="outside the model's vocabulary"):
        corpus_of(tmp_path / "corpus", [example])


def test_replay_jumps_past_the_matches_and_the_bonus_token():
    rows = pack(row(10), row(6))  # 7 and 3 anchors
    assert replayed(rows, accepting([2, 9, 9, 0, 3, 9, 9, 0, 0, 1])) == (10, 6)
    assert replayed(rows, accepting([0] * 10)) == (10, 10)


def two_answers():
    mask = np.array([0, 1, 1, 1, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 0], dtype=bool)
    return anchor_everywhere(Example((0, 0), np.arange(100, 115, dtype=np.int32), 1, mask))


def test_anchors_labels_and_loss_weight_stay_inside_each_answer(toy):
    masked, target = two_answers(), plain_target(toy())
    assert masked.anchors.tolist() == [1, 2, 8, 9, 10, 11, 12]
    assert set(anchor_at_random(masked.example, 4, 0, 0).anchors) < set(masked.anchors)
    rows = pack(row(4), masked)
    chunks = [
        blocks for blocks, _ in plain_drafter_step(target, drafter_shape(toy()), 3).hidden_states(rows, target(rows))
    ]
    labels = [block[real].tolist() for one in chunks for block, real in zip(one.labels, one.label_mask, strict=True)]
    assert labels[1:] == [[102, 103], [103], [109, 110, 111], [110, 111, 112], [111, 112, 113], [112, 113], [113]]
    assert loss_weight(masked, 4) == pytest.approx(sum(slot_weights(4)[: len(one)].sum() for one in labels[1:]))


def test_replay_starts_afresh_at_each_answer():
    assert replayed(pack(two_answers()), accepting([2, 9, 3, 9, 9, 9, 1])) == (7, 3)
    assert replayed(pack(two_answers()), accepting([2, 9, 0, 0, 0, 0, 0])) == (7, 6)


def test_a_runs_steps_are_the_same_from_release_to_release(steps):
    assert steps(anchors=2, recipe="draftpod")[0] == {89: [32, 46], 82: [44, 77], 68: [6, 37], 61: [50, 59]}
    assert steps(anchors=2, recipe="draftpod-2")[0] == {89: [4, 47], 82: [17, 56], 68: [26, 58], 61: [20, 49]}


def test_the_default_rate_stays_level_for_half_the_run():
    rates = [learning_rate(RecipeSettings(), step, 100) for step in (0, 4, 52, 76, 99)]
    assert rates == pytest.approx([2.5e-4, 1e-3, 1e-3, 5e-4, 1e-3 / 48])


def test_the_recipe_is_the_papers():
    rates = [learning_rate(RecipeSettings(recipe="paper"), step, 100) for step in range(100)]
    assert rates[:5] == pytest.approx([1.5e-4, 3e-4, 4.5e-4, 6e-4, 6e-4])
    assert rates[52] == pytest.approx(3e-4)
    assert 0 < rates[-1] < 1e-6
    for block_size, gamma in (16, 7), (10, 5), (8, 4):
        assert slot_weights(block_size) == pytest.approx(np.exp(-(np.arange(1, block_size) - 1) / gamma))


@pytest.mark.parametrize("length", [11, 50, 2000])
def test_the_defaults_second_epoch_anchors_other_tokens_than_the_first(length):
    example = row(length).example
    places = anchor_everywhere(example).anchors
    count = RecipeSettings().anchors_among(len(places))
    first, second = (anchor_evenly(example, count, seed=0, epoch=epoch).anchors for epoch in range(2))
    assert len(set(first)) == count == round(3 / 8 * len(places))
    assert not set(first) & set(second)
