"""Muon (arXiv 2502.16982): momentum, with every direction of a matrix's update made equally strong."""

import torch
from torch import Tensor

MOMENTUM = 0.9
WEIGHT_DECAY = 0.1
ADAMW_RMS = 0.2  # of a typical update. Matching it lets one learning rate serve both
NS_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NS_STEPS = 5


def muon_update(weight: Tensor, gradient: Tensor, momentum: Tensor, learning_rate: float, skipped: Tensor) -> None:
    """Updates the weight and its momentum in place, unless `skipped`, and overwrites the gradient.

    torch's own Muon cannot skip a step without waiting for the GPU.
    """
    applies = (~skipped).float()
    momentum.lerp_(gradient.masked_fill_(skipped, 0), (1 - MOMENTUM) * applies)
    update = newton_schulz(gradient.lerp_(momentum, MOMENTUM))  # Nesterov's look ahead
    step_size = learning_rate * applies
    weight.mul_(1 - step_size * WEIGHT_DECAY)
    weight.addcmul_(update, step_size, value=-ADAMW_RMS * max(weight.shape) ** 0.5)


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
