"""Weighted sums of a table's rows: one for each of the [bags, entries] indices and weights."""

from torch import Tensor
from torch.nn import functional


def embedding_bag(indices: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(indices, table, per_sample_weights=weights.to(table.dtype), mode="sum")


def tuned_embedding_bag(indices: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    from draftpod.train.ops import embedding_bag_triton  # Triton comes only with torch's GPU builds

    return embedding_bag_triton.embedding_bag(indices, table, weights)
