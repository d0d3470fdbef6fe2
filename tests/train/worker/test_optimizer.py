from types import SimpleNamespace

import pytest
import torch

from draftpod.settings.recipes import RECIPES
from draftpod.train.worker.distributed import DistContext
from draftpod.train.worker.muon import balancing_scales, muon_update
from draftpod.train.worker.optimizer import Optimizer
from tests.support.training import drafter_shape, make_job, pack, plain_drafter_step, plain_target, row


def test_updates_are_torchs_adamw_on_the_clipped_mean_gradient_and_a_skip_leaves_no_trace(toy, tmp_path):
    target, rows = plain_target(toy()), pack(row(20))
    ours, theirs = (plain_drafter_step(target, drafter_shape(toy(), "paper")) for _ in range(2))
    optimizer = Optimizer(ours.drafter, DistContext(make_job(tmp_path, toy(), [row(20)])), ours.recipe)
    reference = torch.optim.AdamW(theirs.drafter.parameters(), lr=1e-3, weight_decay=0)
    for loss_weight in 10.0, 1e4, 30.0:  # only the second leaves the gradient short enough to go unclipped
        optimizer.step(ours.forward_backward(rows, target(rows) * torch.nan), loss_weight, 1e-3)
        optimizer.step(ours.forward_backward(rows, target(rows)), loss_weight, 1e-3)
        theirs.forward_backward(rows, target(rows), 1 / loss_weight)
        assert (torch.nn.utils.clip_grad_norm_(theirs.drafter.parameters(), 1.0) > 1) == (loss_weight < 100)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(ours.drafter.state_dict(), theirs.drafter.state_dict(), atol=2e-5, rtol=0)


def test_gains_kernels_and_codebooks_take_steps_ten_times_as_long(toy, tmp_path):
    target, rows = plain_target(toy()), pack(row(20))
    drafter_step = plain_drafter_step(target, drafter_shape(toy()))
    before = {name: weight.clone() for name, weight in drafter_step.drafter.state_dict().items()}
    optimizer = Optimizer(drafter_step.drafter, DistContext(make_job(tmp_path, toy(), [row(20)])), drafter_step.recipe)
    optimizer.step(drafter_step.forward_backward(rows, target(rows)), 10.0, 1e-3)
    for name, weight in drafter_step.drafter.state_dict().items():
        if not name.endswith(("fc.weight", "_proj.weight")):  # AdamW's first step is as long as its rate
            assert float((weight - before[name]).abs().max()) == pytest.approx(
                1e-3 if "projection" in name else 1e-2, rel=0.01
            )


def test_the_default_has_a_rate_for_each_codebook_and_muon_for_every_matmul(toy, tmp_path):
    target, rows = plain_target(toy()), pack(row(20))
    drafter_step = plain_drafter_step(target, drafter_shape(toy()))
    weights = drafter_step.drafter.state_dict()
    before = {name: weight.clone() for name, weight in weights.items()}
    dist = DistContext(make_job(tmp_path, toy(), [row(20)]))
    optimizer = Optimizer(drafter_step.drafter, dist, RECIPES["draftpod-2"])
    optimizer.step(drafter_step.forward_backward(rows, target(rows)), 10.0, 1e-3)
    rates = {"predecessor_codebook": 0.03, "successor_codebook": 0.0025}
    with_adamw = optimizer.gather("exp_avg_sq")
    assert {name for name in weights if name not in with_adamw} == {
        name for name in weights if "proj" in name or name == "fc.weight"
    }
    for name in with_adamw:
        longest_step = float((weights[name] - before[name]).abs().max())
        assert longest_step == pytest.approx(rates.get(name.rpartition(".")[2], 0.01), rel=0.01)


def balanced_update(gradient, skipped=False):
    weight, skipped = torch.zeros_like(gradient), torch.tensor(skipped)
    scales = balancing_scales(gradient, skipped)
    muon_update(weight, gradient.clone(), torch.zeros_like(gradient), 0.1, skipped, scales)
    return weight


def test_a_balanced_update_moves_the_output_alike_whatever_the_sizes_of_the_channels():
    rng = torch.Generator().manual_seed(0)
    inputs, grad_outputs = torch.randn(200, 64, generator=rng), torch.randn(200, 24, generator=rng)
    even, uneven = (x @ balanced_update(grad_outputs.T @ x).T for x in (inputs, inputs * torch.logspace(0, 3, 64)))
    torch.testing.assert_close(uneven / uneven.std(), even / even.std(), atol=1e-3, rtol=0)


def test_balancing_leaves_the_weights_of_a_dead_channel_and_of_a_skipped_step():
    gradient = torch.randn(24, 64, generator=torch.Generator().manual_seed(0))
    gradient[:, 5] = 0
    update = balanced_update(gradient)
    assert update.isfinite().all()
    assert update.any(0).tolist() == [channel != 5 for channel in range(64)]
    assert not balanced_update(torch.zeros(24, 64)).any()
    assert not balanced_update(gradient + torch.inf, skipped=True).any()


@pytest.mark.parametrize("from_scratch", [True, False])
def test_the_first_update_that_counts_balances_random_weights_and_never_trained_ones(toy, tmp_path, from_scratch):
    target, rows = plain_target(toy()), pack(row(20))
    drafter_step = plain_drafter_step(target, drafter_shape(toy()))
    dist = DistContext(make_job(tmp_path, toy(), [row(20)]))
    optimizer = Optimizer(drafter_step.drafter, dist, RECIPES["draftpod-2"], from_scratch)
    weight = drafter_step.drafter.fc.weight.data

    def after_a_step_at_no_rate(states):
        optimizer.step(drafter_step.forward_backward(rows, states), 10.0, 0.0)
        return weight.clone()

    states = target(rows)
    states[:, 7] *= 100
    start = weight.clone()
    assert torch.equal(after_a_step_at_no_rate(states * torch.nan), start)
    first = after_a_step_at_no_rate(states)
    assert torch.equal(after_a_step_at_no_rate(states), first)
    if from_scratch:
        assert first[:, 7].norm() < 0.1 * first.norm(dim=0).median()
    else:
        assert torch.equal(first, start)


def test_matrices_follow_torchs_muon_and_a_skip_leaves_no_trace():
    rng = torch.Generator().manual_seed(0)
    for size in (24, 64), (64, 24):
        start = torch.randn(size, generator=rng)
        ours, momentum, theirs = start.clone(), torch.zeros(size), torch.nn.Parameter(start.clone())
        reference = torch.optim.Muon([theirs], lr=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
        for _ in range(4):
            theirs.grad = torch.randn(size, generator=rng)
            muon_update(ours, torch.full(size, torch.nan), momentum, 0.1, skipped=torch.tensor(True))
            muon_update(ours, theirs.grad.clone(), momentum, 0.1, skipped=torch.tensor(False))
            reference.step()
        assert (ours - theirs).norm() < 0.02 * (ours - start).norm()  # torch's iterates in bf16


def test_gradients_leave_during_the_last_backward_pass_and_only_when_they_are_final(toy):
    target, rows, sent = plain_target(toy()), pack(row(20)), []
    drafter_step = plain_drafter_step(target, drafter_shape(toy()), chunk_anchors=6)
    dist = SimpleNamespace(rank=0, drafter_ranks=[0, 1], device=torch.device("cpu"), broadcast=len)
    dist.reduce_async = lambda gradient, owner, _: sent.append((gradient, gradient.clone(), owner))
    drafter_step.forward_backward(
        rows, target(rows), 1.0, Optimizer(drafter_step.drafter, dist, drafter_step.recipe).start_last_backward
    )
    assert all(torch.equal(final, when_sent) for final, when_sent, _ in sent)
    assert sum(gradient.numel() for gradient, *_ in sent) > 0.7 * drafter_step.drafter.shape.parameters
    assert {owner for *_, owner in sent} == {0, 1}
