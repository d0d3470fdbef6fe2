"""The target's frozen head as one pack's loss sees it: whole, or cut to the step's shortlist."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from draftpod.train.dataset.shortlist import Shortlist
from draftpod.train.drafter.cross_entropy import ChunkLoss, Fp8Head, LossOutput, chunked_cross_entropy
from draftpod.train.ops.utils import to_device

# From the slots' hidden states and labels, and the number of candidates. Tokens are those of the whole vocabulary.
HeadLoss = Callable[[Tensor, Tensor, int], LossOutput]


def head_loss(head: Tensor, loss_fn: ChunkLoss, fp8_head: Fp8Head | None, shortlist: Shortlist | None) -> HeadLoss:
    """Returns the cross-entropy over the shortlist or, without one, over the whole vocabulary."""
    tokens = logit_bias = None
    if shortlist:
        tokens = to_device(shortlist.tokens, head.device)
        logit_bias = to_device(shortlist.logit_bias, head.device)
        head = head[tokens]
        fp8_head = fp8_head.select(tokens) if fp8_head else None
    if fp8_head:
        loss_fn = partial(loss_fn, fp8_head=fp8_head)

    def cross_entropy(hidden: Tensor, labels: Tensor, top_k: int) -> LossOutput:
        bias = logit_bias
        if fp8_head:
            hidden, bias = _without_mean(hidden, head, bias)
        with_bias = partial(loss_fn, bias=bias)
        if tokens is None:
            return chunked_cross_entropy(hidden, labels, head, with_bias, top_k)
        places = torch.searchsorted(tokens, labels).clamp(max=len(tokens) - 1)  # padding's labels may not be listed
        output = chunked_cross_entropy(hidden, places, head, with_bias, top_k)
        return output._replace(candidates=tokens[output.candidates])

    return cross_entropy


@torch.no_grad()
def _without_mean(hidden: Tensor, head: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Moves the mean hidden state into the logits' bias, which keeps it out of fp8.

    A trained drafter's states have most of their length in common. Times the head's rounding error, that would shift
    each token's logit by a fixed amount, which the drafter would learn to undo for a head that no server has.
    """
    mean = hidden.mean(0)
    mean_logits = (head @ mean).float()
    return hidden - mean, mean_logits if bias is None else mean_logits + bias
