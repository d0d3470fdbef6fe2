"""A mixture of experts on the tuned path: the tokens are sorted by expert, and go through two grouped matmuls.

The matmuls are torch's own, at full width. What lies between them is compiled, and nothing waits for the GPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from draftpod.model.target.quantized import QuantizedExperts, QuantizedWeight
from draftpod.train.ops.utils import compile_for_any_length
from draftpod.train.target.projections import apply_dense_mlp, dense_mlp


class Routing(NamedTuple):
    """Where a pack's tokens go. Each is copied once for each of its experts."""

    copies: Tensor
    """[tokens x top_k, hidden], sorted by expert."""
    expert_ids: Tensor
    """Of each copy."""
    expert_ends: Tensor
    """Where each expert's copies end."""
    places: Tensor
    """[tokens, top_k]: where each token's copies are."""
    weights: Tensor
    """[tokens, top_k]: how much each counts."""


class SparseMlp:
    """Adds the output of a layer's experts to the residual stream."""

    def __init__(self) -> None:
        self._route = compile_for_any_length(route)
        self._activate = compile_for_any_length(activate)
        self._combine = compile_for_any_length(combine)
        self._dequantize = compile_for_any_length(dequantize)

    def __call__(self, layer: Any, residual: Tensor) -> Tensor:
        residual, routing = self._route(layer, residual)
        experts = _unquantized_parts(layer)
        hidden = self._grouped_linear(layer, "gate_up_proj", routing.copies, routing.expert_ends)
        hidden = self._activate(experts, hidden, routing.expert_ids)
        hidden = self._grouped_linear(layer, "down_proj", hidden, routing.expert_ends)
        return self._combine(experts, residual, hidden, routing.expert_ids, routing.places, routing.weights)

    def _grouped_linear(self, layer: Any, name: str, inputs: Tensor, expert_ends: Tensor) -> Tensor:
        experts = layer.mlp.experts
        if isinstance(experts, QuantizedExperts) and name in experts.weights:
            weight = self._dequantize(experts.weights[name], inputs.dtype).mT
        else:
            experts = _unquantized_parts(layer)
            weight = getattr(experts, name) if experts.is_transposed else getattr(experts, name).mT
        return functional.grouped_mm(inputs, weight, offs=expert_ends)


def _unquantized_parts(layer: Any) -> Any:
    """Returns transformers' module of the experts, which has their activation and their biases."""
    experts = layer.mlp.experts
    return experts.experts if isinstance(experts, QuantizedExperts) else experts


def route(layer: Any, residual: Tensor) -> tuple[Tensor, Routing]:
    """Returns the residual stream with the shared expert's output, if there is one, and the tokens' routing."""
    mlp = layer.mlp
    normed = layer.post_attention_layernorm(residual)
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    _, weights, chosen = router.forward(normed)  # past the hook that the plain path leaves, which cannot compile
    expert_ids, order = chosen.flatten().sort()
    every_expert = torch.arange(len(router.weight), device=order.device)
    expert_ends = torch.searchsorted(expert_ids, every_expert, right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    if dense_mlp(layer) is not None:
        residual = residual + mlp.shared_expert_gate(normed).sigmoid() * apply_dense_mlp(layer, normed)
    copies = normed[order // chosen.shape[1]]
    return residual, Routing(copies, expert_ids, expert_ends, places.view_as(chosen), weights)


def activate(experts: Any, gate_and_up: Tensor, expert_ids: Tensor) -> Tensor:
    if experts.has_bias:
        gate_and_up = gate_and_up + experts.gate_up_proj_bias[expert_ids]
    activated: Tensor = experts._apply_gate(gate_and_up)
    return activated


def combine(
    experts: Any, residual: Tensor, outputs: Tensor, expert_ids: Tensor, places: Tensor, weights: Tensor
) -> Tensor:
    total = residual.float()
    # As a sum over a dimension, this would compile to a reduction that takes three times as long.
    for place, weight in zip(places.unbind(1), weights.unbind(1), strict=True):
        output = outputs[place].float()
        if experts.has_bias:
            output = output + experts.down_proj_bias[expert_ids[place]]
        total = total + output * weight[:, None]
    return total.to(residual.dtype)


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype)
