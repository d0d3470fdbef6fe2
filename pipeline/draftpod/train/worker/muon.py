"""Muon (arXiv 2502.16982): momentum, with every direction of a matrix's update made equally strong."""

import torch
from torch import Tensor

MOMENTUM = 0.9
WEIGHT_DECAY = 0.1
ADAMW_RMS = 0.2  # of a typical update. Matching it lets one learning rate serve both
NS_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NS_STEPS = 5
MAX_CHANNEL_SCALE = 1000  # a channel that is always zero would get an infinite one


def muon_update(
    weight: Tensor,
    gradient: Tensor,
    momentum: Tensor,
    learning_rate: float,
    skipped: Tensor,
    input_scales: Tensor | None = None,
) -> None:
    """Updates the weight and its momentum in place, unless `skipped`, and overwrites the gradient.

    With `input_scales`, the layer learns as it would if each channel of its input were multiplied by its scale.
    torch's own Muon cannot skip a step without waiting for the GPU.
    """
    applies = (~skipped).float()
    momentum.lerp_(gradient.masked_fill_(skipped, 0), (1 - MOMENTUM) * applies)
    gradient.lerp_(momentum, MOMENTUM)  # Nesterov's look ahead
    if input_scales is None:
        update = newton_schulz(gradient)
    else:
        update = torch.mul(newton_schulz(gradient.mul_(input_scales)), input_scales, out=gradient)
    step_size = learning_rate * applies
    weight.mul_(1 - step_size * WEIGHT_DECAY)
    weight.addcmul_(update, step_size, value=-ADAMW_RMS * max(weight.shape) ** 0.5)


def balancing_scales(gradient: Tensor, skipped: Tensor) -> Tensor:
    """Returns the factor that would bring each channel of a layer's input to their mean size.

    A column of the weight's gradient is in proportion to its channel, so no statistics need to be gathered or saved.
    """
    sizes: Tensor = gradient.norm(dim=0)
    scales = (sizes.mean() / sizes).clamp(max=MAX_CHANNEL_SCALE)
    return scales.masked_fill(skipped | scales.isnan(), 1)


def newton_schulz(matrix: Tensor) -> Tensor:
    """Returns the matrix with its singular values taken to about 1. On a GPU, bf16 has digits enough for that."""
    a, b, c = NS_COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = (wide / wide.norm().clamp(min=1e-12)).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    for _ in range(NS_STEPS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide.T if is_tall else wide
