"""The drafter's attention mask, and two ways to attend under it: dense, and block-sparse."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from draftpod.train.ops.utils import padded

KernelOptions = dict[str, Any]
TILE = 128
BLACKWELL = (10, 0)
# FlexAttention's kernel options, by name. With torch's four warps, the backward pass spills registers on Blackwell.
DEFAULT_TILES: dict[str, KernelOptions] = {"torch's tiles": {}}
BLACKWELL_TILES: dict[str, KernelOptions] = {"8 warps": {"bwd_num_warps": 8}} | DEFAULT_TILES

# From the slots' queries, keys and values and the context's keys and values, all [tokens, heads, head_dim],
# to [slots, heads x head_dim].
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class MaskRanges:
    """A mask in which each slot sees one range of the pack's tokens and one range of slots. Ends are exclusive."""

    context_start: Tensor
    context_end: Tensor
    slot_start: Tensor
    slot_end: Tensor


def mask_ranges(anchors: Tensor, row_starts: Tensor, block_size: int, window: int | None, causal: bool) -> MaskRanges:
    """Builds the mask: a block sees its own row strictly before its anchor, and itself.

    A window is measured from each slot.
    """
    slots = torch.arange(len(anchors) * block_size, device=anchors.device)
    block = slots // block_size
    offset = slots % block_size
    anchor = anchors[block]
    row_start = row_starts[block]
    first_slot = slots - offset
    slot_end = slots + 1 if causal else first_slot + block_size
    if window is None:
        return MaskRanges(row_start, anchor, first_slot, slot_end)
    context_start = torch.maximum(row_start, anchor + offset - (window - 1))
    return MaskRanges(context_start, anchor, first_slot.maximum(slots - (window - 1)), slot_end.minimum(slots + window))


def dense_attention(ranges: MaskRanges, context_tokens: int) -> Attend:
    """Returns attention through torch's SDPA, with the mask written out."""

    def within(count: int, start: Tensor, end: Tensor) -> Tensor:
        keys = torch.arange(count, device=start.device)
        return (keys >= start[:, None]) & (keys < end[:, None])

    sees_context = within(context_tokens, ranges.context_start, ranges.context_end)
    mask = torch.cat([sees_context, within(len(ranges.slot_end), ranges.slot_start, ranges.slot_end)], dim=1)

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        group = query.shape[1] // key.shape[1]
        key = torch.cat([context_key, key]).repeat_interleave(group, dim=1)
        value = torch.cat([context_value, value]).repeat_interleave(group, dim=1)
        query, key, value = map(_heads_first, (query, key, value))
        return _tokens_first(functional.scaled_dot_product_attention(query, key, value, mask))

    return attend


def tile_candidates(device: torch.device) -> dict[str, KernelOptions]:
    """Returns the kernel options that are worth timing on this device."""
    is_blackwell = device.type == "cuda" and torch.cuda.get_device_capability(device) >= BLACKWELL
    return BLACKWELL_TILES if is_blackwell else DEFAULT_TILES


class SparseAttention:
    """FlexAttention at one fixed shape. Padding is in no tile's list, so it costs nothing but its copy."""

    def __init__(self, max_context_tokens: int, max_slots: int, kernel_options: KernelOptions | None = None) -> None:
        self._kernel_options = kernel_options or None
        self._context = _round_up_to_tiles(max_context_tokens)
        # With a single tile of queries, FlexAttention would switch to its decoding kernel.
        self._slots = _round_up_to_tiles(max(max_slots, 2 * TILE))
        self._flex: Callable[..., object] = torch.compile(flex_attention, dynamic=False)

    def __call__(self, ranges: MaskRanges, context_tokens: int) -> Attend:
        mask = self.block_mask(ranges)
        slots = len(ranges.slot_end)

        def joined(context: Tensor, own: Tensor) -> Tensor:
            return torch.cat([padded(context, self._context), padded(own, self._slots)])

        def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
            inputs = padded(query, self._slots), joined(context_key, key), joined(context_value, value)
            query, key, value = map(_heads_first, inputs)
            attended = self._flex(
                query, key, value, block_mask=mask, enable_gqa=True, kernel_options=self._kernel_options
            )
            assert isinstance(attended, Tensor)
            return _tokens_first(attended)[:slots]

        return attend

    def block_mask(self, ranges: MaskRanges) -> BlockMask:
        """Works the tile lists out from the ranges. create_block_mask would test every pair of query and key."""
        start = padded(ranges.context_start.int(), self._slots)
        end = padded(ranges.context_end.int(), self._slots)
        own_start = padded((ranges.slot_start + self._context).int(), self._slots)
        own_end = padded((ranges.slot_end + self._context).int(), self._slots)

        def mask_mod(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return ((key >= start[query]) & (key < end[query])) | ((key >= own_start[query]) & (key < own_end[query]))

        tile_start = torch.arange(0, self._context + self._slots, TILE, device=start.device)

        def touches(first: Tensor, last: Tensor) -> Tensor:
            return (first[:, None] < tile_start + TILE) & (last[:, None] > tile_start) & (first < last)[:, None]

        is_touched = (touches(start, end) | touches(own_start, own_end)).unflatten(0, (-1, TILE)).any(1)
        is_full = ((start[:, None] <= tile_start) & (end[:, None] >= tile_start + TILE)).unflatten(0, (-1, TILE)).all(1)
        return BlockMask.from_kv_blocks(
            *_kv_blocks(is_touched & ~is_full), *_kv_blocks(is_full), BLOCK_SIZE=TILE, mask_mod=mask_mod
        )


def _kv_blocks(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Turns a boolean table of tiles into BlockMask's counts and indices."""
    chosen = tiles.int()[None, None]
    return chosen.sum(-1, dtype=torch.int32), chosen.argsort(dim=-1, descending=True, stable=True).int()


def _round_up_to_tiles(count: int) -> int:
    return -(-count // TILE) * TILE


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1).flatten(1)
