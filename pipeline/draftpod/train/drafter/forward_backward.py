"""Runs the drafter over one pack: forward and backward to train, or forward alone to draft for an evaluation.

The context's keys and values are computed once. The blocks then go through in chunks, so that memory does not
grow with the number of anchors.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from draftpod.settings.recipes import Recipe
from draftpod.train.dataset.batches import Pack
from draftpod.train.drafter.attention import Attend, mask_ranges
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.blocks import Blocks, chunk_blocks
from draftpod.train.drafter.head import head_loss
from draftpod.train.drafter.losses import DrafterLoss
from draftpod.train.drafter.model import Drafter
from draftpod.train.ops.utils import to_device
from draftpod.train.recipe import slot_weights


@dataclass(frozen=True)
class DrafterStep:
    """The drafter, with the target's frozen embedding and head that it borrows.

    The `states` that its methods take are the target's, [tokens, layers x hidden]: the tapped layers and then, where
    soft labels or an evaluation need it, the final state that the target's head reads.
    """

    drafter: Drafter
    embedding: Tensor
    head: Tensor
    backend: Backend
    recipe: Recipe
    logit_softcap: float | None = None
    """The target's, for soft labels. The drafter's own logits have no cap, in training as in SGLang."""

    def forward_backward(
        self,
        pack: Pack,
        states: Tensor,
        loss_scale: Tensor | float = 1.0,
        before_last_chunk: Callable[[], None] | None = None,
    ) -> Tensor:
        """Accumulates the gradient of the recipe's loss, times `loss_scale`.

        Returns the sum of the paper's loss whatever the recipe, since D-PACE's own rises as the drafter learns.
        """
        backend = self.backend
        loss = DrafterLoss(
            self.recipe,
            self.head,
            head_loss(self.head, backend.loss, backend.fp8_head, pack.shortlist),
            self.drafter.candidate_selector,
            backend,
            self.logit_softcap,
        )
        final_states = self.final_states(states)
        context_kv = self._context_kv(pack, states)
        # The chunks add up their gradients here, and the context's own backward pass runs once.
        detached_kv = [tensor.detach().requires_grad_() for tensor in context_kv]
        decay = to_device(slot_weights(self.drafter.shape.block_size), states.device)
        total = torch.zeros((), device=states.device)
        chunks = list(self._chunks(pack))
        for blocks in chunks:
            if before_last_chunk and blocks is chunks[-1]:
                before_last_chunk()
            weights = blocks.label_mask * decay
            # No name holds the hidden states, so that they are freed before the next chunk's forward pass.
            losses = loss.backward(blocks, self._forward(blocks, detached_kv), final_states, weights, loss_scale)
            total += (losses * weights.flatten()).sum()
        torch.autograd.backward(context_kv, [tensor.grad for tensor in detached_kv])
        return total

    @torch.no_grad()
    def hidden_states(self, pack: Pack, states: Tensor) -> Iterator[tuple[Blocks, Tensor]]:
        """Yields each chunk, with what its slots 1 and up hand to the head: [blocks x (block_size - 1), hidden]."""
        context_kv = self._context_kv(pack, states)
        for blocks in self._chunks(pack):
            yield blocks, self._forward(blocks, context_kv)

    def final_states(self, states: Tensor) -> Tensor:
        """Returns the columns of `states` that follow the tapped layers."""
        return states[:, self.drafter.fc.weight.shape[1] :]

    def _context_kv(self, pack: Pack, states: Tensor) -> list[Tensor]:
        """Returns the context's keys, then its values, for each layer in turn."""
        context = self.backend.context(self.drafter, states)
        rope = self.drafter.rope(to_device(pack.positions, states.device))
        pairs = (self.backend.context_kv(layer.self_attn, context, *rope) for layer in self.drafter.layers)
        return [tensor for pair in pairs for tensor in pair]

    def _chunks(self, pack: Pack) -> Iterator[Blocks]:
        block_size = self.drafter.shape.block_size
        return chunk_blocks(pack, block_size, self.backend.chunk_anchors, self.head.device, self.backend.in_fp8)

    def _forward(self, blocks: Blocks, context_kv: list[Tensor]) -> Tensor:
        """Returns the final hidden states of a chunk's slots 1 and up."""
        shape = self.drafter.shape
        backend = self.backend
        offsets = torch.arange(shape.block_size, device=self.head.device)
        tokens = torch.where(offsets == 0, blocks.anchor_tokens[:, None], shape.mask_token)
        rope = self.drafter.rope(((blocks.anchors - blocks.row_starts)[:, None] + offsets).flatten())

        def attention(sliding: bool) -> Attend:
            window = shape.window if sliding else None
            causal = sliding if shape.causal is None else shape.causal
            ranges = mask_ranges(blocks.anchors, blocks.row_starts, shape.block_size, window, causal)
            return backend.attention(ranges, len(context_kv[0]))

        attend = {sliding: attention(sliding) for sliding in set(shape.sliding)}
        # Asking for this gradient lets the first layer share the others' compiled code.
        residual = self.embedding[tokens.flatten()].float().requires_grad_(torch.is_grad_enabled())
        for index, (layer, sliding) in enumerate(zip(self.drafter.layers, shape.sliding, strict=True)):
            qkv, conv_kernel = backend.before_attention(layer, residual, *rope, backend.in_fp8)
            attended = attend[sliding](*qkv, *context_kv[2 * index : 2 * index + 2])
            residual = backend.after_attention(layer, residual, attended, conv_kernel, backend.in_fp8)
        hidden = backend.output(self.drafter, residual)
        return hidden.view(-1, shape.block_size, shape.hidden_size)[:, 1:].flatten(0, 1)
