"""fp8's arithmetic and its proof. The casts are real; only the matmul is a stand-in."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from draftpod.train.dataset.shortlist import Shortlist
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.cross_entropy import Fp8Head, chunk_loss, fp8_chunk_loss, topk_tokens
from draftpod.train.drafter.head import head_loss
from draftpod.train.protocol.job import Fp8RefusedError
from draftpod.train.target import packed
from draftpod.train.worker import parity_check
from draftpod.train.worker.parity_check import MIN_FP8_STATE_COSINE, ParityCheck
from examples.toy_model import save_toy_model
from tests.support.kernels import SOUND, scaled_mm
from tests.support.training import drafter_shape, gradient, pack, plain_drafter_step, plain_target, row


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(packed, "compile_for_any_length", lambda function: function)


@pytest.fixture
def calm(tmp_path):
    """A target whose layers add little to the stream, as trained ones do."""
    return lambda family="qwen3": plain_target(save_toy_model(tmp_path / family, family, initializer_range=0.02))


def with_outliers(target, layers=slice(None)):
    """The same function, with one channel of each MLP's input ten million times larger and its weights smaller."""
    for layer in target.model.model.layers[layers]:
        layer.post_attention_layernorm.weight[0] *= 1e7
        layer.mlp.gate_proj.weight[:, 0] /= 1e7
        layer.mlp.up_proj.weight[:, 0] /= 1e7
    return target


@pytest.mark.parametrize("family", ["llama", "qwen3", "hybrid"])
def test_a_target_in_fp8_proves_itself_and_keeps_no_wide_copy(calm, family):
    target, rows, notes = calm(family), pack(row(40), row(21)), []
    expected = target(rows)
    states = ParityCheck(notes.append, in_fp8=True).choose_target(target, [SOUND], rows)(rows)
    assert 0.995 < cosine_similarity(states, expected).mean() < 0.99999
    assert [note.text for note in notes] == ["tuned, with sound kernels", "tuned in fp8"]
    layers = target.model.model.layers.state_dict().values()
    assert all(tensor.dtype == torch.float8_e4m3fn for tensor in layers if tensor.numel() >= 2048)


def test_a_target_with_planted_outliers_is_refused_fp8_and_passes_without_it(calm):
    rows, notes = pack(row(40)), []
    with pytest.raises(Fp8RefusedError, match="the target"):
        ParityCheck(notes.append, in_fp8=True).choose_target(with_outliers(calm()), [SOUND], rows)
    ParityCheck(notes.append).choose_target(with_outliers(calm()), [SOUND], rows)
    ParityCheck(notes.append, in_fp8=True, random_weights=True).choose_target(with_outliers(calm()), [SOUND], rows)
    outcomes = [note.text.split(",")[0] for note in notes]
    assert outcomes == ["tuned", "not tuned in fp8", "tuned", "tuned", "tuned in fp8"]
    assert notes[1].reason.startswith("5 layers have outliers")


def test_small_errors_that_add_up_past_the_bar_are_refused(calm, monkeypatch):
    notes = []
    monkeypatch.setattr(parity_check, "MIN_FP8_STATE_COSINE", 0.9999)
    with pytest.raises(Fp8RefusedError, match="the target"):
        ParityCheck(notes.append, in_fp8=True).choose_target(calm(), [SOUND], pack(row(40)))
    assert notes[-1].reason.startswith("cosine 0.99")


def test_the_worst_layer_stays_in_bf16_if_that_brings_small_errors_within_the_bar(calm, monkeypatch):
    rows = pack(row(40))

    def check(bar):
        notes = []
        monkeypatch.setattr(parity_check, "MIN_FP8_STATE_COSINE", bar)
        tuned = ParityCheck(notes.append, in_fp8=True).choose_target(calm(), [SOUND], rows)
        return float(notes[-1].reason.split()[1]), sum(layer.mlp_in.scale is None for layer in tuned.layers)

    all_in_fp8, kept = check(bar=0)
    assert kept == 0
    assert check(bar=all_in_fp8 + 1e-4)[1] == 1


def test_the_one_layer_with_outliers_stays_in_bf16_and_the_others_go_to_fp8(calm):
    target, rows, notes = with_outliers(calm(), slice(1, 2)), pack(row(40)), []
    expected = target(rows)
    tuned = ParityCheck(notes.append, in_fp8=True).choose_target(target, [SOUND], rows)
    assert [layer.mlp_in.weight.dtype.itemsize for layer in tuned.layers] == [1, 4, 1, 1, 1]
    assert notes[1].reason.endswith("at layer 1")
    assert cosine_similarity(tuned(rows), expected).mean() > 0.995


def test_a_kernels_small_fault_is_not_taken_for_fp8s_rounding(calm):
    target, rows, notes = calm(), pack(row(40)), []
    faulty = replace(SOUND, attend=lambda *arguments: 1.15 * SOUND.attend(*arguments))
    with pytest.raises(Fp8RefusedError, match="the target"):
        ParityCheck(notes.append, in_fp8=True).choose_target(target, [faulty], rows)
    assert float(notes[0].reason.split()[1]) > MIN_FP8_STATE_COSINE


@pytest.mark.parametrize("block_size", [4, 10, 16])
def test_the_drafters_gradient_in_fp8_is_the_plain_one_with_some_noise(toy, block_size):
    target, rows = plain_target(toy(), whole=True), pack(row(40), row(13))
    plain = plain_drafter_step(target, drafter_shape(toy(), block_size=block_size))
    narrow = Backend(21, loss=fp8_chunk_loss, fp8_head=Fp8Head.quantize(plain.head))
    (loss, ours), (expected, theirs) = (
        gradient(one, rows, target(rows)) for one in (replace(plain, backend=narrow), plain)
    )
    assert float(loss) == pytest.approx(float(expected), rel=0.005)
    assert 0.01 < (ours - theirs).norm() / theirs.norm() < 0.25
    assert ParityCheck(print, in_fp8=True).choose_drafter(plain, {"fp8": narrow}, rows, target(rows)).backend is narrow
    with pytest.raises(Fp8RefusedError, match="the drafter"):
        ParityCheck(print, in_fp8=True).choose_drafter(
            plain, {"fp8": replace(narrow, output=lambda *_: 1 / 0)}, rows, target(rows)
        )


def test_a_drafter_that_has_learnt_its_rows_in_fp8_still_passes(toy):
    target, rows = plain_target(toy(), whole=True), pack(row(40))
    states = target(rows)
    plain = plain_drafter_step(target, drafter_shape(toy()))
    narrow = Backend(64, loss=fp8_chunk_loss, fp8_head=Fp8Head.quantize(plain.head))
    optimizer = torch.optim.Adam(plain.drafter.parameters())
    for step in range(60):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 60)
        gradient(replace(plain, backend=narrow), rows, states)
        optimizer.step()
    ours, theirs = (gradient(one, rows, states)[1] for one in (replace(plain, backend=narrow), plain))
    assert cosine_similarity(ours, theirs, dim=0) < parity_check.MIN_FP8_GRADIENT_COSINE
    assert ParityCheck(print, in_fp8=True).choose_drafter(plain, {"fp8": narrow}, rows, states).backend is narrow


def test_what_all_hidden_states_have_in_common_shifts_no_logit_in_fp8():
    rng = torch.Generator().manual_seed(0)
    head = torch.randn(1024, 64, generator=rng) / 8
    hidden = 0.1 * torch.randn(32, 64, generator=rng) + 8 * torch.randn(64, generator=rng)
    labels = torch.arange(32)
    ours = head_loss(head, fp8_chunk_loss, Fp8Head.quantize(head), None)(hidden, labels, 4)
    torch.testing.assert_close(
        ours.losses, head_loss(head, chunk_loss, None, None)(hidden, labels, 4).losses, atol=0.2, rtol=0
    )


@pytest.mark.parametrize("sureness", [0, 0.1, 0.2])
def test_the_loss_in_fp8_holds_for_a_head_with_a_large_mean_and_a_drafter_that_is_sure(sureness):
    rng = torch.Generator().manual_seed(0)
    centred, labels = torch.randn(4096, 64, generator=rng), torch.arange(32)
    hidden, head = sureness * centred[labels] + 0.1 * torch.randn(32, 64, generator=rng), centred + 30
    losses, gradients, *_ = fp8_chunk_loss(hidden, labels, head=head, fp8_head=Fp8Head.quantize(head))
    expected_losses, expected, *_ = chunk_loss(hidden, labels, head=centred)  # the mean would cost fp32 digits too
    assert float(losses.mean()) == pytest.approx(float(expected_losses.mean()), rel=0.05)
    assert cosine_similarity(gradients, expected).min() > 0.95


def test_the_candidates_in_fp8_have_the_plain_chances():
    rng = torch.Generator().manual_seed(0)
    hidden, head = 0.3 * torch.randn(32, 64, generator=rng), torch.randn(4096, 64, generator=rng)
    output = fp8_chunk_loss(hidden, torch.arange(32), head=head, fp8_head=Fp8Head.quantize(head), top_k=16)
    expected = (hidden @ head.T).log_softmax(-1)
    assert (output.logprobs - expected.gather(1, output.candidates)).abs().mean() < 0.15
    assert (output.logprobs - expected.topk(16).values).abs().mean() < 0.15


def test_top_tokens_that_are_found_in_fp8_have_exact_logits_in_falling_order():
    rng = torch.Generator().manual_seed(0)
    hidden, head = 0.3 * torch.randn(32, 64, generator=rng), torch.randn(4096, 64, generator=rng) + 3
    logits, tokens = topk_tokens(hidden, head, 20, Fp8Head.quantize(head))
    expected = hidden @ head.T
    torch.testing.assert_close(logits, expected.gather(1, tokens))
    torch.testing.assert_close(logits[:, :10], expected.topk(10).values)


def test_a_shortlist_in_fp8_gives_the_plain_loss_and_candidates():
    rng = torch.Generator().manual_seed(0)
    head = torch.randn(1024, 64, generator=rng) / 8
    labels = torch.arange(32) * 3
    hidden = torch.randn(32, 64, generator=rng) + 8 * head[labels]
    shortlist = Shortlist.draw(np.arange(1024) < 100, 256, offset=0.5)
    ours = head_loss(head, fp8_chunk_loss, Fp8Head.quantize(head), shortlist)(hidden, labels, 4)
    theirs = head_loss(head, chunk_loss, None, shortlist)(hidden, labels, 4)
    torch.testing.assert_close(ours.losses, theirs.losses, atol=0.15, rtol=0)
    assert (ours.gradients - theirs.gradients).norm() < 0.1 * theirs.gradients.norm()
    assert (ours.candidates == theirs.candidates[:, :1]).any(1).all()
