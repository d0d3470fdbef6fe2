"""The sizes of packs and chunks that a plan may choose from."""

import math
from collections.abc import Iterator

from draftpod.plan.rates import TUNED_SLOTS
from draftpod.plan.workload import Workload
from draftpod.settings import Settings

PACK_TOKENS = 8192  # on a GPU, unless a row is longer
PLAIN_SLOTS = 2048  # in a chunk of the plain path, whose mask grows with their square
MIN_SLOTS = 1024
MAX_WHOLE_PACK_SLOTS = 1.5 * TUNED_SLOTS  # a pack of up to this many would be cut into two small chunks


def piece_sizes(work: Workload, settings: Settings, on_gpu: bool, tuned: bool) -> Iterator[tuple[int, int]]:
    """Yield a pack's tokens and a chunk's anchors, the largest first. Chunks shrink first: they take far more."""
    block_size = work.drafter.block_size
    pack_tokens = settings.pack_tokens or max(work.longest_row, PACK_TOKENS if on_gpu else 0)
    step_anchors = settings.rows_per_step(work.rows) * settings.anchors_among(work.longest_row)
    max_slots = TUNED_SLOTS if tuned else PLAIN_SLOTS
    chunk_anchors = settings.chunk_anchors or min(max_slots // block_size, pack_tokens, step_anchors)

    # As if the rows had no prompts, so that no pack has more.
    pack_anchors = math.ceil(pack_tokens / work.mean_row * settings.anchors_among(work.mean_row))
    whole_pack = min(pack_anchors, pack_tokens, step_anchors)
    if tuned and not settings.chunk_anchors and TUNED_SLOTS < whole_pack * block_size <= MAX_WHOLE_PACK_SLOTS:
        yield pack_tokens, whole_pack

    while True:
        yield pack_tokens, chunk_anchors
        if not settings.chunk_anchors and chunk_anchors * block_size > MIN_SLOTS:
            chunk_anchors //= 2
        elif not settings.pack_tokens and pack_tokens > work.longest_row:
            pack_tokens = max(work.longest_row, pack_tokens // 2)
        else:
            return
