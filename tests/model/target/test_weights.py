"""Every family and every quantized layout loads as the model that its own library reads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, Mxfp4Config

from draftpod.errors import UserError
from draftpod.model.files import find_model
from draftpod.model.target import quantized as quantized_module
from draftpod.model.target import sink_attention
from draftpod.model.target.quantized import QuantizedWeight, decode
from draftpod.model.target.trainable import trainable_target, unserved_architecture
from draftpod.model.target.weights import embedding_and_head, load_model
from tests.support.targets import (
    LAYOUTS,
    PLAIN_FAMILIES,
    TUNED_FAMILIES,
    UNSERVED_FAMILIES,
    save_family,
    save_quantized,
    transformers_model,
)
from tests.support.training import CPU, target_shape

TOKENS = torch.randint(3, 256, (1, 24), generator=torch.Generator().manual_seed(0))
QUANTIZED = [("qwen3_moe", layout) for layout in LAYOUTS] + [
    ("gpt_oss", "mxfp4"),
    ("hybrid", "nvfp4-modelopt"),
    ("qwen3_next", "fp8"),
    ("gemma3", "int4"),
    ("gemma4", "nvfp4"),
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(sink_attention, "SINK_QUERIES_AT_ONCE", 10)
    monkeypatch.setattr(quantized_module, "WEIGHTS_AT_ONCE", 3000)


@torch.no_grad()
def assert_same_model(ours, theirs, tolerance=1e-4):
    outputs = [model(input_ids=TOKENS, output_hidden_states=True, use_cache=False) for model in (ours, theirs)]
    results = [(output.logits, *output.hidden_states) for output in outputs]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def layer_bytes(model):
    return sum(tensor.nbytes for name, tensor in model.state_dict().items() if "layers" in name and tensor.dim() > 1)


@pytest.mark.parametrize("family", TUNED_FAMILIES + PLAIN_FAMILIES)
def test_a_family_loads_as_its_language_model(tiny, family):
    files = find_model(str(tiny(family)))
    trainable_target(files)
    assert bool(unserved_architecture(files)) == (family in UNSERVED_FAMILIES)
    model = load_model(files.folder, torch.float32, CPU)
    assert_same_model(model, transformers_model(files.folder))
    assert not [name for name in model.state_dict() if "vis" in name]


@pytest.mark.parametrize(("family", "layout"), QUANTIZED)
def test_a_quantized_checkpoint_stays_small_and_has_the_values_that_it_was_rounded_to(tiny, family, layout):
    quantized, rounded = tiny(family, layout)
    assert trainable_target(find_model(str(quantized))).quantization.name == layout.split("-")[0]
    model = load_model(quantized, torch.float32, CPU)
    assert_same_model(model, transformers_model(rounded))
    assert layer_bytes(model) < 0.4 * layer_bytes(load_model(rounded, torch.float32, CPU))


@pytest.mark.parametrize(
    ("family", "layout", "config"), [("llama", "fp8", FineGrainedFP8Config), ("gpt_oss", "mxfp4", Mxfp4Config)]
)
def test_the_layouts_that_transformers_can_dequantize_give_its_values(tmp_path, family, layout, config):
    source = save_family(tmp_path / "source", family, hidden_size=256, intermediate_size=384, num_hidden_layers=2)
    quantized, _ = save_quantized(source, tmp_path, layout)
    theirs = transformers_model(quantized, quantization_config=config(dequantize=True)).float()
    assert_same_model(load_model(quantized, torch.float32, CPU), theirs, tolerance=1e-3)


def test_the_last_fp8_block_may_be_cut_short(tmp_path):
    source = save_family(tmp_path / "source", "llama", hidden_size=192, intermediate_size=320, num_hidden_layers=2)
    quantized, rounded = save_quantized(source, tmp_path, "fp8")
    assert_same_model(load_model(quantized, torch.float32, CPU), transformers_model(rounded), tolerance=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "gpt_oss"])
def test_rounding_to_fp8_while_loading_keeps_the_model_in_a_quarter_of_fp32(tiny, family):
    exact = load_model(tiny(family), torch.float32, CPU, layers=1)
    rounded = load_model(tiny(family), torch.float32, CPU, layers=1, round_to_fp8=True)
    states = [model.model(TOKENS, use_cache=False).last_hidden_state for model in (exact, rounded)]
    assert 0.99 < torch.cosine_similarity(*states, dim=-1).mean() < 0.99999
    assert layer_bytes(rounded) < 0.3 * layer_bytes(exact)


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "fp8"), ("llama", "nvfp4"), ("qwen3_moe", "awq"), QUANTIZED[-4]]
)
def test_random_weights_have_the_configs_format_and_the_usual_spread(tiny, family, layout):
    model = load_model(tiny(family, layout)[0], torch.float32, CPU, random_weights=True)
    weights = [module.dequantize(torch.float32) for module in model.modules() if isinstance(module, QuantizedWeight)]
    assert len(weights) >= 12
    assert all(0.07 < weight.std() < 0.14 for weight in weights)
    assert model(input_ids=TOKENS).logits.isfinite().all()


def test_a_missing_scale_is_named(tiny, tmp_path):
    quantized, _ = save_quantized(tiny("llama"), tmp_path, "nvfp4-modelopt")
    tensors = load_file(quantized / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale_2"]
    save_file(tensors, quantized / "model.safetensors")
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj\.weight_scale_2 is missing"):
        load_model(quantized, torch.float32, CPU)


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gemma4"])
def test_the_drafter_borrows_gemmas_embedding_with_its_scale(tiny, family):
    embedding, head = embedding_and_head(load_model(tiny(family), torch.float32, CPU, layers=0))
    stored = transformers_model(tiny(family)).get_input_embeddings().weight
    torch.testing.assert_close(head, stored)
    torch.testing.assert_close(embedding, stored * 64**0.5)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "gpt_oss", "gemma3", "mistral3"])
def test_keys_that_a_config_leaves_out_have_transformers_defaults(tmp_path, family):
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(tmp_path / "full")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    assert target_shape(tmp_path) == target_shape(tmp_path / "full")


def test_every_code_has_its_formats_value():
    codes = torch.arange(256).byte()
    e4m3 = codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(decode(codes, "e4m3")[e4m3.isfinite()], e4m3[e4m3.isfinite()])
    assert torch.equal(decode(codes[1:-1], "e8m0"), codes[1:-1].view(torch.float8_e8m0fnu).float())
    assert decode(codes[:16], "e2m1").tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
