"""Cross-entropy through the frozen head, a chunk of logits at a time."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from draftpod.plan.memory import LOGITS_AT_ONCE
from draftpod.train.ops import fp8

TOPK_FINALISTS = 2048  # the second round of `topk` searches from this many logits to twice as many


class LossOutput(NamedTuple):
    """What is kept of each slot's logits."""

    losses: Tensor
    gradients: Tensor
    """Of each loss, by its slot's hidden state."""
    candidates: Tensor
    """The top-k tokens."""
    logprobs: Tensor
    """Of the candidates."""


# From a chunk's hidden states and labels and, by keyword, the head, the number of candidates and a logit bias.
ChunkLoss = Callable[..., LossOutput]


@torch.no_grad()
def chunked_cross_entropy(
    hidden: Tensor, labels: Tensor, head: Tensor, loss_fn: ChunkLoss, top_k: int = 0
) -> LossOutput:
    """Applies `loss_fn` to as many slots at a time as their logits fit in memory."""
    chunks = zip(_chunks(hidden, head), _chunks(labels, head), strict=True)
    outputs = [loss_fn(*chunk, head=head, top_k=top_k) for chunk in chunks]
    return LossOutput(*map(torch.cat, zip(*outputs, strict=True)))


def chunk_loss(
    hidden: Tensor, labels: Tensor, *, head: Tensor, top_k: int = 0, bias: Tensor | None = None
) -> LossOutput:
    """Computes one chunk's loss and its gradient together. The head is frozen, so the logits need not be kept."""
    logits = functional.linear(hidden, head, None if bias is None else bias.to(head.dtype))
    top_logits, candidates = topk(logits, top_k)
    logits = logits.float()
    label_logits = logits.gather(1, labels[:, None])
    if torch.compiler.is_compiling():  # this form fuses into two passes over the logits
        logsumexp = logits.logsumexp(-1, keepdim=True)
        is_label = torch.arange(len(head), device=labels.device) == labels[:, None]
        losses = logsumexp - label_logits
        grad_logits = (logits - logsumexp).exp() - is_label.float()
    else:  # and this one makes a single copy of them
        logprobs = logits.log_softmax(-1)
        losses = -logprobs.gather(1, labels[:, None])
        grad_logits = logprobs.exp_().scatter_add_(1, labels[:, None], torch.full_like(losses, -1))
    return LossOutput(losses[:, 0], grad_logits.to(head.dtype) @ head, candidates, top_logits - (label_logits + losses))


class Fp8Head(NamedTuple):
    """The head in fp8, less its mean row, which changes neither loss nor gradient but would use up fp8's digits."""

    mean: Tensor
    weight: Tensor
    weight_t: Tensor
    scale: Tensor

    @classmethod
    def quantize(cls, head: Tensor) -> Self:
        pieces = head.split(8192)
        mean = head.mean(0, dtype=torch.float32)
        scale = torch.stack([(piece - mean).abs().amax() for piece in pieces]).amax() / torch.finfo(fp8.E4M3).max
        weight = torch.cat([((piece - mean) / scale).to(fp8.E4M3) for piece in pieces])
        return cls(mean, weight, weight.T.contiguous(), scale)

    def select(self, tokens: Tensor) -> Self:
        """Returns the head of these tokens alone."""
        weight = self.weight.view(torch.uint8)[tokens].view(fp8.E4M3)  # not every torch can index fp8
        return self._replace(weight=weight, weight_t=weight.T.contiguous())


def fp8_chunk_loss(
    hidden: Tensor, labels: Tensor, *, head: Tensor, fp8_head: Fp8Head, top_k: int = 0, bias: Tensor | None = None
) -> LossOutput:
    """Computes `chunk_loss` with both matmuls in fp8.

    The label's own term stays out of fp8: where the drafter is sure, it is a small difference of large numbers.
    """
    quantized = fp8.quantize_per_row(hidden)
    fp8_max = torch.finfo(fp8.E4M3).max
    unscaled = fp8.unscaled_linear(quantized.values, fp8_head.weight)
    scale = quantized.scale * fp8_head.scale
    if bias is not None:
        unscaled = (unscaled + bias / scale).to(unscaled.dtype)
    top_unscaled, candidates = topk(unscaled, max(1, top_k))
    logits = (unscaled.float() - top_unscaled[:, :1]) * scale
    exps = logits.exp()
    total = exps.sum(-1, keepdim=True)
    losses = total.log() - logits.gather(1, labels[:, None])
    is_label = torch.arange(len(head), device=labels.device) == labels[:, None]
    other_exps = torch.where(is_label, 0, exps * fp8_max).to(fp8.E4M3)
    others = fp8.unscaled_linear(other_exps, fp8_head.weight_t, fast_accum=False)
    gradients = others * (fp8_head.scale / fp8_max / total) + (-losses).expm1() * (head[labels] - fp8_head.mean)
    logprobs = (top_unscaled[:, :top_k].float() - top_unscaled[:, :1]) * scale - total.log()
    return LossOutput(losses[:, 0], gradients.to(hidden.dtype), candidates[:, :top_k], logprobs)


def topk(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Does what torch.topk does, which is slow on a whole vocabulary.

    It searches in two rounds, since the highest logits lie in the groups with the highest maxima.
    """
    if not k:
        return logits[:, :0].clone(), logits.new_empty(len(logits), 0, dtype=torch.long)
    group = max(1, TOPK_FINALISTS >> (k.bit_length() - 1))
    grouped = logits.shape[1] // group * group
    if grouped <= k * group:
        return logits.topk(k)
    groups = logits[:, :grouped].unflatten(1, (-1, group)).amax(-1).topk(k).indices
    members = (groups[..., None] * group + torch.arange(group, device=logits.device)).flatten(1)
    rest = torch.arange(grouped, logits.shape[1], device=logits.device).expand(len(logits), -1)
    tokens = torch.cat([members, rest], dim=1)
    top_logits, indices = logits.gather(1, tokens).topk(k)
    return top_logits, tokens.gather(1, indices)


def topk_tokens(hidden: Tensor, head: Tensor, k: int, fp8_head: Fp8Head | None = None) -> tuple[Tensor, Tensor]:
    """Returns the logits and the ids of each hidden state's top-k tokens.

    Given the head in fp8, it finds the tokens with that, and computes only their logits at full width.
    """

    def top_of(chunk: Tensor) -> tuple[Tensor, Tensor]:
        if fp8_head is None:
            return topk(chunk @ head.T, k)
        _, tokens = topk(fp8.unscaled_linear(fp8.quantize_per_row(chunk).values, fp8_head.weight), k)
        logits, order = (head[tokens] @ chunk[..., None])[..., 0].sort(descending=True)
        return logits, tokens.gather(1, order)

    logits, tokens = zip(*map(top_of, _chunks(hidden, head)), strict=True)
    return torch.cat(logits), torch.cat(tokens)


def _chunks(rows: Tensor, head: Tensor) -> list[Tensor]:
    count = -(-len(rows) * len(head) // LOGITS_AT_ONCE[head.device.type])
    # Copies, not views: compiled code is specialised on a view's base and offset.
    return [chunk.clone() for chunk in rows.tensor_split(min(count, len(rows)))]
