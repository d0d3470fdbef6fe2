"""The two ways to run the drafter: plain eager torch, and tuned for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from draftpod.train.drafter.attention import Attend, KernelOptions, MaskRanges, SparseAttention, dense_attention
from draftpod.train.drafter.blocks import fp8_aligned_blocks
from draftpod.train.drafter.cross_entropy import ChunkLoss, Fp8Head, chunk_loss, fp8_chunk_loss
from draftpod.train.drafter.model import Attention, Drafter, Layer, Selector
from draftpod.train.ops.embedding_bag import embedding_bag, tuned_embedding_bag
from draftpod.train.ops.utils import compile_for_any_length

PLAIN_CHUNK_SLOTS = 2048  # a dense mask grows with the square of this


@dataclass(frozen=True)
class Backend:
    """The functions that make up the drafter's pass. Both backends do the same arithmetic."""

    chunk_anchors: int
    attention: Callable[[MaskRanges, int], Attend] = dense_attention
    context: Callable[..., Tensor] = Drafter.context
    context_kv: Callable[..., tuple[Tensor, Tensor]] = Attention.context_kv
    before_attention: Callable[..., tuple[tuple[Tensor, Tensor, Tensor], Tensor | None]] = Layer.before_attention
    after_attention: Callable[..., Tensor] = Layer.after_attention
    output: Callable[..., Tensor] = Drafter.output
    selector_scores: Callable[..., Tensor] = Selector.forward
    embedding_bag: Callable[[Tensor, Tensor, Tensor], Tensor] = embedding_bag
    loss: ChunkLoss = chunk_loss
    fp8_head: Fp8Head | None = None

    @property
    def in_fp8(self) -> bool:
        return self.fp8_head is not None

    @classmethod
    def plain(cls, chunk_anchors: int, block_size: int) -> Self:
        return cls(min(chunk_anchors, PLAIN_CHUNK_SLOTS // block_size))

    @classmethod
    def tuned(
        cls,
        chunk_anchors: int,
        block_size: int,
        pack_tokens: int,
        fp8_head: Fp8Head | None = None,
        kernel_options: KernelOptions | None = None,
    ) -> Self:
        """Compiles each function, and attends with FlexAttention.

        Given the head in fp8, the slots' matmuls run in fp8 too. The context's are too few to matter.
        """
        return cls(
            chunk_anchors,
            attention=SparseAttention(
                pack_tokens, fp8_aligned_blocks(chunk_anchors, block_size) * block_size, kernel_options
            ),
            context=compile_for_any_length(Drafter.context),
            context_kv=compile_for_any_length(Attention.context_kv),
            before_attention=compile_for_any_length(Layer.before_attention),
            after_attention=compile_for_any_length(Layer.after_attention),
            output=compile_for_any_length(Drafter.output),
            selector_scores=compile_for_any_length(Selector.forward),
            embedding_bag=tuned_embedding_bag,
            loss=compile_for_any_length(fp8_chunk_loss) if fp8_head else compile_for_any_length(chunk_loss),
            fp8_head=fp8_head,
        )
