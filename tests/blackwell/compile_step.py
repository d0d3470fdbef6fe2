"""Compiles every Triton and Inductor kernel of a training step on the 27B's shape, for a card that is not here.

python -m tests.blackwell.compile_step sm_100|sm_120 [PART...]

It fails if a kernel does not compile, takes more shared memory than the card has, or spills heavily.
"""

import sys
import traceback
from dataclasses import replace

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AutoConfig, AutoModelForCausalLM

from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.target.layers import quantize_weights
from draftpod.model.target.quantized import QuantizedWeight
from draftpod.model.target.shape import TargetShape
from draftpod.plan.piece_sizes import PACK_TOKENS
from draftpod.plan.rates import TUNED_SLOTS
from draftpod.plan.workload import shortlist_size
from draftpod.settings import Settings
from draftpod.settings.recipes import DEFAULT_RECIPE, RECIPES
from draftpod.train.dataset.shortlist import Shortlist
from draftpod.train.drafter.attention import SparseAttention, mask_ranges, tile_candidates
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.cross_entropy import Fp8Head
from draftpod.train.drafter.forward_backward import DrafterStep
from draftpod.train.drafter.model import Drafter
from draftpod.train.ops import fp8, fp8_triton
from draftpod.train.target.fp8_layers import quantize_layers
from draftpod.train.target.kernels import installed_kernels
from draftpod.train.target.packed import PackedTarget
from draftpod.train.target.projections import fuse_projections
from tests.blackwell.absent_gpu import CARDS, pretend_to_have
from tests.plan.conftest import QWEN_27B
from tests.support.training import pack, row

GPU = torch.device("cuda", 0)
TARGET = TargetShape.from_config(QWEN_27B)
DRAFTER = DrafterShape.for_target(TARGET, Settings(), mask_token=0)
CHUNK_ANCHORS = TUNED_SLOTS // DRAFTER.block_size
ROW_TOKENS = 2040
PACK = pack(*(row(ROW_TOKENS, anchors=range(2, 502), seed=seed) for seed in range(PACK_TOKENS // ROW_TOKENS)))
SHORTLIST = Shortlist.draw(np.isin(np.arange(TARGET.vocab_size), PACK.tokens), shortlist_size(TARGET.vocab_size), 0)
EXPERTS = {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
OVERSIZED_TILES = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 128, "fwd_num_stages": 8}


def empty(*size, dtype=torch.bfloat16):
    return torch.empty(*size, dtype=dtype, device=GPU)


def in_fp8_or_nvfp4(name, weight):
    """Stores experts in NVFP4 and the rest in blocks of FP8, as mixed checkpoints do."""

    def one_for_each(inputs, dtype=torch.uint8):
        return empty(*weight.shape[:-1], weight.shape[-1] // inputs, dtype=dtype)

    if not name.endswith("experts"):
        return QuantizedWeight("e4m3", codes=one_for_each(1), scales=one_for_each(128, torch.float32))
    row_scales = one_for_each(weight.shape[-1], torch.float32)
    return QuantizedWeight("e2m1", "e4m3", codes=one_for_each(2), scales=one_for_each(16), row_scales=row_scales)


def target(config=QWEN_27B, quantize=lambda *_: None):
    """One layer of each kind, in bf16 and in fp8."""
    config = config | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    with GPU:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
    model.requires_grad_(False)
    quantize_weights(model.model, "layers", quantize)
    fuse_projections(model)
    packed = PackedTarget(model, (0, 1), installed_kernels()[-1])
    packed(PACK)
    quantize_layers(packed)
    packed(PACK)


def quantized_experts():
    torch._dynamo.reset()
    target(QWEN_27B | EXPERTS, in_fp8_or_nvfp4)


def drafter(in_fp8=False):
    with GPU:
        model = Drafter(DRAFTER, torch.bfloat16)
    head = empty(TARGET.vocab_size, TARGET.hidden_size)
    fp8_head = Fp8Head.quantize(head) if in_fp8 else None
    tiles = next(iter(tile_candidates(GPU).values()))
    backend = Backend.tuned(CHUNK_ANCHORS, DRAFTER.block_size, PACK_TOKENS, fp8_head, tiles)
    step = DrafterStep(model, head, head, backend, RECIPES[DEFAULT_RECIPE])
    states = empty(len(PACK), (len(DRAFTER.target_layer_ids) + 1) * TARGET.hidden_size)
    for shortlist in SHORTLIST, None:
        step.forward_backward(replace(PACK, shortlist=shortlist), states)


def drafter_in_fp8():
    drafter(in_fp8=True)
    for dtype in fp8.E4M3, fp8.E5M2:  # on fake tensors, the custom op skips its kernel
        fp8_triton.cast_and_transpose(empty(TUNED_SLOTS, TARGET.hidden_size), torch.empty((), device=GPU), dtype)


def attend(kernel_options, backward):
    anchors = torch.empty(CHUNK_ANCHORS, dtype=torch.long, device=GPU)
    ranges = mask_ranges(anchors, anchors, DRAFTER.block_size, window=None, causal=False)
    query = empty(TUNED_SLOTS, DRAFTER.heads, DRAFTER.head_dim).requires_grad_(backward)
    lengths = TUNED_SLOTS, TUNED_SLOTS, PACK_TOKENS, PACK_TOKENS
    keys_and_values = (empty(length, DRAFTER.kv_heads, DRAFTER.head_dim).requires_grad_(backward) for length in lengths)
    attended = SparseAttention(PACK_TOKENS, TUNED_SLOTS, kernel_options)(ranges, PACK_TOKENS)(query, *keys_and_values)
    if backward:
        attended.sum().backward()


def other_tiles():
    """They may spill, since the start times them against the first."""
    for kernel_options in list(tile_candidates(GPU).values())[1:]:
        attend(kernel_options, backward=True)


def oversized_tiles():
    """This part has to be found at fault, or the check could not fail."""
    attend(OVERSIZED_TILES, backward=False)


PARTS = {
    part.__name__: part for part in (oversized_tiles, other_tiles, drafter, drafter_in_fp8, target, quantized_experts)
}


def main(architecture, *names):
    card = CARDS[architecture]
    usages = pretend_to_have(card)
    passed = True
    for name in names or PARTS:
        usages.clear()
        try:
            with FakeTensorMode(allow_non_fake_inputs=True):
                PARTS[name]()
        except Exception:
            print(f"{architecture} {name} FAILS: {traceback.format_exc(-7)}", flush=True)
            passed = False
            continue
        shared = max(usage.shared_bytes for usage in usages)
        stack = max(usage.stack_bytes for usage in usages)
        print(f"{architecture} {name}: {len(usages)} kernels, up to {shared:,} bytes shared and {stack:,} spilled")
        faults = sorted({usage.fault(card) for usage in usages} - {None})
        if name == "other_tiles":
            holds = shared <= card.shared_bytes
        elif name == "oversized_tiles":
            holds = shared > card.shared_bytes
        else:
            holds = not faults
        for fault in faults:
            print(f"  {'as expected' if holds else 'FAILS'}: {fault}", flush=True)
        passed &= holds
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
