"""Experts, sinks, windows and quantized weights with the real kernels, compiled, against the plain path."""

import json

import pytest
import torch
from torch.nn.functional import cosine_similarity

from draftpod.model.target.weights import load_model
from draftpod.train.target.fp8_layers import quantize_layers
from draftpod.train.target.kernels import installed_kernels
from draftpod.train.target.packed import PackedTarget
from draftpod.train.target.projections import fuse_projections
from draftpod.train.target.reference import PlainTarget
from tests.support.targets import save_family
from tests.support.training import TAPS, pack, row

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.02}
MANY_EXPERTS = {"num_local_experts": 64}  # some get no token of a short pack
MXFP4_EXPERTS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def cosines_with_one_compilation(tuned, expected):
    """Yields each pack's cosines at all tokens, and at the starts of its rows, where a leak would show."""
    for step, (rows, states) in enumerate(expected):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            cosines = cosine_similarity(tuned(rows).float(), states.float()).cpu()
        yield cosines, cosines[rows.positions < 4]


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("gpt_oss", None),
        ("gpt_oss", MXFP4_EXPERTS),
        ("qwen3_next", None),
        ("qwen3_moe", {"quant_method": "fp8"}),
        ("llama", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        ("llama", {"quant_method": "awq"}),
    ],
    ids=["gpt_oss", "mxfp4", "qwen3_next", "fp8", "nvfp4", "awq"],
)
def test_the_packed_target_equals_rows_alone_in_bf16_and_in_fp8(tmp_path, family, quantization):
    """Compares medians: rounding tips a random router to another expert, in fp8 for up to a third of the tokens."""
    torch._dynamo.reset()
    deltas = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if family == "qwen3_next" else {}
    config = save_family(tmp_path, family, **SIZES | deltas) / "config.json"
    if quantization:
        changes = {"quantization_config": quantization} | (MANY_EXPERTS if family == "qwen3_moe" else {})
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    model = load_model(tmp_path, torch.bfloat16, GPU, TAPS[-1] + 1, random_weights=bool(quantization))
    packs = [pack(row(5), row(200), row(700)), pack(row(41)), pack(row(300), row(77))]
    expected = [(rows, PlainTarget(model, TAPS)(rows)) for rows in packs]
    fuse_projections(model)
    for kernels in installed_kernels():
        tuned = PackedTarget(model, TAPS, kernels)
        for everywhere, at_starts in cosines_with_one_compilation(tuned, expected):
            assert min(everywhere.median(), at_starts.median()) > 0.995
    quantize_layers(tuned)
    for everywhere, at_starts in cosines_with_one_compilation(tuned, expected):
        assert everywhere.median() > 0.98
        assert at_starts.median() > 0.98 or quantization is MXFP4_EXPERTS  # where a third are tipped, so few say little
