"""How fast would the peers train for this target? Needs a GPU, and `pip install --no-deps speculators==0.9.0`.

    python -m benchmarks.peer_drafter MODEL [--prefill-rate TOKENS_PER_SECOND]

MODEL needs only its config.json. It times the forward and backward pass of speculators' drafter, as its trainer runs
them, at the sizes that draftpod gives the paper's recipe. With SGLang's rate from `target_routes`, it also gives the
baseline: what one GPU makes when it does both in turn.
"""

import argparse
import statistics
import sys
import time
from typing import Any
from unittest.mock import MagicMock

import torch
from transformers import Qwen3Config

from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.files import find_model
from draftpod.model.target.shape import TargetShape
from draftpod.settings import RecipeSettings

TOKENS_PER_ANCHOR = 4
TOKENS_PER_PROMPT_TOKEN = 8
WARM_UP_PASSES = 3
TIMED_PASSES = 7


def peer_drafter(shape: DrafterShape, device: torch.device) -> Any:
    sys.modules["speculators.train.data"] = MagicMock()  # its data loader, which needs many more packages
    from speculators import DFlashDraftModel, DFlashSpeculatorConfig

    if device.type == "cuda":  # torch 2.11 fails to trace its fused loss, so that runs between the compiled graphs
        from speculators.losses import fused

        fused.fused_ce_loss = torch.compiler.disable(fused.fused_ce_loss)
    layers = Qwen3Config(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        use_sliding_window=True,
        sliding_window=shape.window,
        layer_types=["sliding_attention" if sliding else "full_attention" for sliding in shape.sliding],
        attn_implementation="simple_flex_attention" if device.type == "cuda" else "eager",
    )
    config = DFlashSpeculatorConfig(
        transformer_layer_config=layers,
        draft_vocab_size=shape.vocab_size,
        block_size=shape.block_size,
        aux_hidden_state_layer_ids=list(shape.target_layer_ids),
        mask_token_id=shape.mask_token,
    )
    with device:
        drafter = DFlashDraftModel(config)
    for borrowed in (drafter.embed_tokens, drafter.lm_head, drafter.verifier_lm_head):  # they start as NaN
        borrowed.weight.data.normal_(std=0.02)
    return drafter.train()


def drafter_rate(shape: DrafterShape, rows: int, row_tokens: int, device: torch.device) -> float:
    """Returns the row tokens a second of the median pass over one pack of these rows."""
    drafter = peer_drafter(shape, device)
    tokens = rows * row_tokens
    implementation = "fused" if device.type == "cuda" else "eager"
    options, _ = drafter.get_trainer_kwargs(
        loss_fn="ce", loss_implementation=implementation, max_anchors=tokens // TOKENS_PER_ANCHOR
    )
    with device:
        indices = torch.arange(tokens)[None]
        positions = indices % row_tokens
        batch = {
            "hidden_states": torch.randn(1, tokens, len(shape.target_layer_ids) * shape.hidden_size).bfloat16(),
            "verifier_last_hidden_states": torch.randn(1, tokens, shape.hidden_size).bfloat16(),
            "input_ids": torch.randint(shape.vocab_size, (1, tokens)),
            "loss_mask": positions >= row_tokens // TOKENS_PER_PROMPT_TOKEN,
            "document_ids": indices // row_tokens,
            "position_ids": positions,
        }
    seconds = []
    for _ in range(WARM_UP_PASSES + TIMED_PASSES):
        start = time.monotonic()
        with torch.autocast(device.type, torch.bfloat16):
            _, loss, _ = drafter(**batch, **options)
        drafter.zero_grad()
        loss.backward()
        assert loss.isfinite()  # which also waits for the GPU
        seconds.append(time.monotonic() - start)
    return tokens / statistics.median(seconds[WARM_UP_PASSES:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prefill-rate", type=float)
    parser.add_argument("--rows", type=int, default=2, help="in a pack; each row's logits take 4 GB a copy")
    parser.add_argument("--row-tokens", type=int, default=2048)
    options = parser.parse_args()
    target = TargetShape.from_model(find_model(options.model))
    shape = DrafterShape.for_target(target, RecipeSettings(recipe="paper"), mask_token=0)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    rate = drafter_rate(shape, options.rows, options.row_tokens, device)
    print(f"speculators' drafter, {shape.parameters / 1e9:.2f}B parameters: {rate:,.0f} tok/s")
    if options.prefill_rate:
        print(f"with SGLang's prefill: {1 / (1 / rate + 1 / options.prefill_rate):,.0f} tok/s")


if __name__ == "__main__":
    main()
