"""The drafter's loss: each slot's cross-entropy, the selector's loss, and the weight of each slot."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draftpod.settings.recipes import Recipe
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.blocks import Blocks
from draftpod.train.drafter.cross_entropy import LossOutput
from draftpod.train.drafter.head import HeadLoss
from draftpod.train.drafter.model import Selector
from draftpod.train.drafter.soft_labels import SoftLabels

MIN_ACCEPT_PROB = 1e-3  # added before the log, so that a slot whose candidates all miss has a finite loss


@dataclass(frozen=True)
class Targets:
    """What each slot should draft."""

    labels: Tensor
    """The written tokens."""
    tokens: Tensor
    probs: Tensor
    """Both [slots, k]: the soft labels, or else the written token alone."""

    def probs_of(self, candidates: Tensor) -> Tensor:
        """Returns the probability of each of the [slots, candidates]."""
        return torch.where(candidates[..., None] == self.tokens[:, None], self.probs[:, None], 0).sum(-1)


@dataclass(frozen=True)
class DrafterLoss:
    """A recipe's loss."""

    recipe: Recipe
    head: Tensor
    head_loss: HeadLoss
    selector: Selector | None
    backend: Backend
    logit_softcap: float | None = None

    def backward(
        self, blocks: Blocks, hidden: Tensor, final_states: Tensor, decay_weights: Tensor, loss_scale: Tensor | float
    ) -> Tensor:
        """Backpropagates one chunk's loss from `hidden`, and returns each slot's cross-entropy with its label.

        `final_states` are what the target's head read, for soft labels. `decay_weights` are the paper's slot weights.
        """
        labels = blocks.labels.flatten()
        output = self.head_loss(hidden, labels, self.selector.top_k if self.selector else 0)

        targets = Targets(labels, labels[:, None], torch.ones_like(output.losses[:, None]))
        if sampling := self.recipe.soft_labels:
            states = final_states[blocks.label_positions - 1]
            by_position = SoftLabels.from_states(
                states, blocks.label_tokens, self.head, sampling, self.logit_softcap, self.backend
            )
            tokens, probs, gradient_shift = by_position.select(blocks.label_index)
            targets = Targets(labels, tokens, probs)
            output.gradients.add_(gradient_shift)
            if weight := self.recipe.state_loss_weight:
                output.gradients.add_(state_gradient(hidden.detach(), states, blocks.label_index), alpha=weight)

        selector_losses = None
        accept_probs = (-output.losses).exp()
        if self.selector:
            selector_losses, accept_probs = self._selector_loss(hidden, blocks.previous_tokens, output, targets)

        weights = decay_weights
        if self.recipe.use_dpace:
            weights = dpace_weights(accept_probs.view_as(decay_weights), blocks.label_mask)
        weights = weights.flatten() * loss_scale

        # The cross-entropy's gradient is known already, so autograd starts from `hidden`, below the head.
        tensors = [hidden]
        grad_tensors = [output.gradients.mul_(weights[:, None])]
        if selector_losses is not None:
            tensors.append(selector_losses)
            grad_tensors.append(weights)
        torch.autograd.backward(tensors, grad_tensors)
        return output.losses

    def _selector_loss(
        self, hidden: Tensor, previous_tokens: Tensor, output: LossOutput, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """Returns each slot's loss over its candidates, and the probability that its label is accepted.

        A slot counts in serving only if all before it were right, so the true token is the only predecessor worth
        learning from.
        """

        def scores(candidates: Tensor) -> Tensor:
            return self.backend.selector_scores(self.selector, hidden, previous_tokens, candidates)

        if self.recipe.selector_loss == "cross_entropy":
            return selector_cross_entropy(output, scores, targets)
        logits = _candidate_logits(hidden, self.head, output.candidates, output.logprobs, self.backend)
        return lk_loss((logits + scores(output.candidates)).softmax(-1), output.candidates, targets)


def lk_loss(draft_probs: Tensor, candidates: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Returns the negative log of the probability that a sampled draft is accepted: LK (arXiv 2602.23881).

    Also returns that probability given the written token.
    """
    accept_probs = draft_probs.minimum(targets.probs_of(candidates)).sum(-1)
    p = targets.probs_of(targets.labels[:, None])[:, 0]
    q = torch.where(candidates == targets.labels[:, None], draft_probs, 0).sum(-1)
    given_label = torch.where(p > 0, (q / p).clamp(max=1), accept_probs)
    return -(accept_probs + MIN_ACCEPT_PROB).log(), given_label.detach()


def selector_cross_entropy(
    output: LossOutput, scores: Callable[[Tensor], Tensor], targets: Targets
) -> tuple[Tensor, Tensor]:
    """Returns the cross-entropy over the candidates, and the probability that the label is drafted.

    A label that the head missed takes the last candidate's place: the selector then learns from the first step on,
    and its loss does not jump when rounding moves a label in or out.
    """
    labels = targets.labels[:, None]
    is_found = (output.candidates == labels).any(-1, keepdim=True)
    ranks = torch.arange(output.candidates.shape[1], device=labels.device)
    is_replaced = ~is_found & (ranks == ranks[-1])
    candidates = torch.where(is_replaced, labels, output.candidates)
    logprobs = torch.where(is_replaced, -output.losses[:, None], output.logprobs)
    selector_logprobs = (logprobs + scores(candidates)).log_softmax(-1)
    losses = -(targets.probs_of(candidates) * selector_logprobs).sum(-1)
    picks_label = torch.where(candidates == labels, selector_logprobs.detach(), 0).sum(-1).exp()
    return losses, picks_label * logprobs.exp().sum(-1) * is_found[:, 0]


class _CandidateLogits(torch.autograd.Function):
    """Ties the candidates' logits, which are known already, to the hidden states that they came from."""

    @staticmethod
    def forward(
        ctx: Any, _hidden: Tensor, head: Tensor, candidates: Tensor, logits: Tensor, backend: Backend
    ) -> Tensor:
        ctx.save_for_backward(candidates, head)
        ctx.embedding_bag = backend.embedding_bag
        return logits.clone()

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor, None, None, None, None]:
        return ctx.embedding_bag(*ctx.saved_tensors, grad_logits), None, None, None, None


_candidate_logits: Callable[..., Tensor] = _CandidateLogits.apply


def state_gradient(hidden: Tensor, states: Tensor, state_index: Tensor) -> Tensor:
    """Returns the gradient of each slot's squared distance from the target's state, over that state's squared norm."""
    index = state_index.flatten()
    factors = 2 / states.float().square().sum(-1, keepdim=True).clamp(min=1e-12)
    return (hidden - states[index]).mul_(factors[index])


def dpace_weights(label_probs: Tensor, label_mask: Tensor) -> Tensor:
    """Weights each of [blocks, slots] by the accepted length that depends on it: D-PACE (arXiv 2605.18810).

    Each probability is moved halfway to 1, or a young drafter would learn nothing past its first slots.
    """
    survival = (0.5 + 0.5 * label_probs).cumprod(1) * label_mask
    return survival.flip(1).cumsum(1).flip(1)
