"""The recipes' losses, and the figures of an evaluation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from draftpod.model.drafter_shape import SelectorShape
from draftpod.settings.recipes import RECIPES
from draftpod.train.dataset.shortlist import Shortlist
from draftpod.train.drafter.cross_entropy import topk
from draftpod.train.drafter.losses import dpace_weights
from draftpod.train.protocol.acceptance import Acceptance, replay
from tests.support.training import accepting, drafter_shape, gradient, pack, plain_drafter_step, plain_target, row


def test_a_slot_weighs_the_expected_length_that_hangs_on_it():
    probs, real = torch.tensor([[1.0, 0.5, 0.0], [0.0, 1.0, 1.0]]), torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()
    assert dpace_weights(probs, real).tolist() == [[1 + 0.75 + 0.375, 0.75 + 0.375, 0.375], [1, 0.5, 0]]


@pytest.mark.parametrize("vocab_size", [320, 4096, 4100])
def test_the_search_in_two_rounds_finds_what_topk_finds(vocab_size):
    logits = torch.randn(6, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[0, :20] += 9  # all in one group
    logits[1, -3:] += 9  # in the last, which may not be whole
    torch.testing.assert_close(tuple(topk(logits, 16)), tuple(logits.topk(16)))


@pytest.mark.parametrize("soft", [False, True], ids=["hard labels", "soft labels"])
def test_the_gradient_is_that_of_the_loss_written_out_slot_by_slot(toy, soft):
    target, one = plain_target(toy(), whole=soft), row(40)
    theirs = AutoModelForCausalLM.from_pretrained(toy())(torch.from_numpy(pack(one).tokens)[None]).logits[0].detach()
    taught = (theirs / 0.5).masked_fill(theirs < theirs.topk(8).values[:, -1:], -torch.inf).softmax(-1)
    taught = taught if soft else torch.eye(theirs.shape[1])[pack(one).tokens[1:]]
    drafter_step = plain_drafter_step(
        target, drafter_shape(toy(), selector=SelectorShape(rank=8, candidates=100)), chunk_anchors=7
    )
    rows, states, selector = pack(one), target(pack(one)), drafter_step.drafter.candidate_selector
    context = drafter_step._context_kv(rows, states)
    hidden = torch.cat([drafter_step._forward(blocks, context) for blocks in drafter_step._chunks(rows)]).unflatten(
        0, (-1, 3)
    )
    total, chosen = 0, 0
    for anchor, block in zip(one.anchors, hidden, strict=True):
        tokens, losses, survival = one.example.tokens[anchor : anchor + 4].tolist(), [], [1.0]
        for slot, previous, label, probs in zip(block, tokens, tokens[1:], taught[anchor:], strict=False):
            logprobs = (drafter_step.head @ slot).log_softmax(0)
            leading, candidates = logprobs.detach().topk(100)
            if not (is_found := label in candidates):
                leading[-1], candidates[-1] = logprobs[label].item(), label
            wanted = selector.predecessor_codebook[previous] * (selector.hidden_projection.weight @ slot)
            choices = (leading + selector.successor_codebook[candidates] @ wanted).log_softmax(0)
            (choice,) = choices[candidates == label]
            losses.append(-probs @ logprobs - probs[candidates] @ choices)
            survival.append(survival[-1] * (0.5 + 0.5 * is_found * (choice.exp() * leading.exp().sum()).item()))
            chosen += is_found
        total += sum(loss * sum(survival[slot:]) for slot, loss in enumerate(losses, 1))
    expected = torch.cat(
        [part.flatten() for part in torch.autograd.grad(total, list(drafter_step.drafter.parameters()))]
    )
    assert 10 < chosen < 100
    torch.testing.assert_close(gradient(drafter_step, rows, states)[1], expected, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("soft", [False, True], ids=["hard labels", "soft labels"])
@pytest.mark.parametrize("shortlisted", [False, True], ids=["whole vocabulary", "shortlist"])
def test_the_default_recipes_gradient_is_that_of_its_loss_written_out(toy, soft, shortlisted):
    target = plain_target(toy(), whole=True)
    one = row(40)
    rows = pack(one)
    states = target(rows)
    step = plain_drafter_step(target, drafter_shape(toy(), selector=SelectorShape(rank=8, candidates=100)), 7)
    recipe = RECIPES["draftpod-2"]
    step = replace(step, recipe=recipe if soft else replace(recipe, soft_labels=None))
    selector = step.drafter.candidate_selector
    final_states = step.final_states(states)
    vocab_size = len(step.head)

    top_logits, top_tokens = (final_states @ step.head.T).topk(20)
    top_probs = top_logits.softmax(-1)
    top_probs = top_probs * (top_probs.cumsum(-1) - top_probs < 0.95)
    taught = torch.zeros(40, vocab_size).scatter(1, top_tokens, top_probs / top_probs.sum(-1, keepdim=True))
    taught = taught if soft else torch.eye(vocab_size)[rows.tokens[1:]]
    bias = torch.zeros(vocab_size)
    if shortlisted:
        shortlist = Shortlist.draw(np.isin(np.arange(vocab_size), one.example.answer_tokens), 160, offset=0.3)
        rows = replace(rows, shortlist=shortlist)
        bias = torch.full((vocab_size,), -torch.inf)
        bias[shortlist.tokens] = torch.from_numpy(shortlist.logit_bias)

    context = step._context_kv(rows, states)
    hidden = torch.cat([step._forward(blocks, context) for blocks in step._chunks(rows)]).unflatten(0, (-1, 3))
    total = 0
    for anchor, block in zip(one.anchors, hidden, strict=True):
        losses = []
        survival = [1.0]
        for position, slot in zip(range(anchor, 39), block, strict=False):
            previous, label = rows.tokens[position : position + 2]
            logits = step.head @ slot
            leading, candidates = (logits + bias).topk(100)
            wanted = selector.predecessor_codebook[previous] * (selector.hidden_projection.weight @ slot)
            drafted = (leading + selector.successor_codebook[candidates] @ wanted).softmax(0)
            q = torch.zeros(vocab_size).scatter(0, candidates, drafted)
            p = taught[position]
            accepted = q.minimum(p).sum()
            loss = (logits + bias).logsumexp(0) - p @ logits - (accepted + 1e-3).log()
            if soft:
                loss = loss + 4 * (slot - final_states[position]).square().sum() / final_states[position].square().sum()
            losses.append(loss)
            given_label = min(1, (q[label] / p[label]).item()) if p[label] else accepted.item()
            survival.append(survival[-1] * (0.5 + 0.5 * given_label))
        total += sum(loss * sum(survival[slot:]) for slot, loss in enumerate(losses, 1))
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(total, list(step.drafter.parameters()))])
    torch.testing.assert_close(gradient(step, rows, states)[1], expected, atol=5e-4, rtol=1e-3)


def test_acceptance_by_slot_counts_the_passes_that_were_made():
    counts = replay(np.zeros(8, int), accepting([3, 9, 9, 9, 0, 1, 9, 0], block_size=4))
    figures = Acceptance.from_replays(counts[None])
    assert (figures.acceptance_length, figures.blocks, figures.by_slot) == (9 / 4, 4, [0.5, 0.25, 0.25])
    assert figures.interval is None


def test_the_interval_holds_the_true_length_for_about_95_in_100_sets_of_unlike_rows():
    rng, hits = np.random.default_rng(0), 0
    for _ in range(400):
        passes, is_easy = rng.integers(5, 50, 64), rng.random(64) < 0.5
        replays = np.stack([passes * (1 + is_easy), passes * ~is_easy, passes * is_easy], axis=1)
        low, high = Acceptance.from_replays(replays).interval
        hits += low < 1.5 < high
    assert 365 < hits < 392
