"""Labels from the target's distribution, in place of the one token that it wrote."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from draftpod.settings.recipes import LabelSampling
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.cross_entropy import topk_tokens


class SoftLabels(NamedTuple):
    """For each position in a row, the target's top-k tokens and their probabilities, which sum to 1."""

    tokens: Tensor
    probs: Tensor
    gradient_shift: Tensor
    """What they add to the gradient of the cross-entropy with the written token. It does not depend on the drafter."""

    @classmethod
    def from_states(
        cls,
        final_states: Tensor,
        written_tokens: Tensor,
        head: Tensor,
        sampling: LabelSampling,
        logit_softcap: float | None,
        backend: Backend,
    ) -> Self:
        """Computes them from the states that the target's head read when it wrote those tokens."""
        logits, tokens = topk_tokens(final_states, head, sampling.top_k, backend.fp8_head)
        logits = logits.float()
        if logit_softcap:
            logits = (logits / logit_softcap).tanh() * logit_softcap
        probs = (logits / sampling.temperature).softmax(-1)
        if sampling.top_p < 1:
            probs = torch.where(probs.cumsum(-1) - probs < sampling.top_p, probs, 0)
            probs = probs / probs.sum(-1, keepdim=True)
        # Weighted so, the written token's row does not cancel against itself, which bf16 would leave a remainder of.
        other_probs = torch.where(tokens == written_tokens[:, None], 0, probs)
        weights = torch.cat([other_probs.sum(-1, keepdim=True), -other_probs], dim=1)
        rows = torch.cat([written_tokens[:, None], tokens], dim=1)
        return cls(tokens, probs, backend.embedding_bag(rows, head, weights))

    def select(self, indices: Tensor) -> Self:
        return type(self)(*(part[indices.flatten()] for part in self))
