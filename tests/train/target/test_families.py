"""Each family and quantization gives transformers' states: row by row, packed, in fp8, and stage by stage."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import cosine_similarity

from draftpod.model.target.weights import load_model
from draftpod.plan.layout import stage_layers
from draftpod.settings.recipes import RECIPES
from draftpod.train.drafter.soft_labels import SoftLabels
from draftpod.train.protocol.events import Stepped
from draftpod.train.target import experts, packed
from draftpod.train.target.packed import PackedTarget
from draftpod.train.target.pipeline_stage import Stage
from draftpod.train.target.projections import DequantizingLinear, fuse_projections
from draftpod.train.target.reference import PlainTarget
from draftpod.train.worker.parity_check import ParityCheck
from tests.support.kernels import SOUND, scaled_mm
from tests.support.targets import PLAIN_FAMILIES, TUNED_FAMILIES, save_family, save_quantized, transformers_model
from tests.support.training import CPU, TAPS, make_job, of_kind, pack, plain_target, row, work

ROWS = [row(40), row(2), row(5), row(17)]
QUANTIZED = [
    ("qwen3_moe", "fp8"),
    ("qwen3_moe", "gptq"),
    ("gpt_oss", "mxfp4"),
    ("hybrid", "nvfp4-modelopt"),
    ("qwen3_next", "fp8"),
    ("qwen3_5_moe", "nvfp4"),
]


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    for module in packed, experts:
        monkeypatch.setattr(module, "compile_for_any_length", lambda function: function)


@torch.no_grad()
def transformers_states(folder, layers):
    """Of each row by itself."""
    model = transformers_model(folder)
    outputs = [model(input_ids=torch.from_numpy(pack(one).tokens)[None], output_hidden_states=True) for one in ROWS]
    return torch.cat([torch.cat([output.hidden_states[layer + 1][0] for layer in layers], 1) for output in outputs])


def packed_target(plain):
    fuse_projections(plain.model)
    return PackedTarget(plain.model, plain.target_layer_ids, SOUND)


@pytest.mark.parametrize(("family", "layout"), [(family, None) for family in TUNED_FAMILIES] + QUANTIZED)
def test_packed_rows_have_the_states_that_transformers_gives_each_alone(tiny, uncompiled, family, layout):
    folder, same_values = tiny(family, layout) if layout else (tiny(family), tiny(family))
    plain = plain_target(folder, whole=True)
    expected = transformers_states(same_values, plain.target_layer_ids)
    torch.testing.assert_close(packed_target(plain)(pack(*ROWS)), expected, atol=5e-4, rtol=1e-3)
    torch.testing.assert_close(plain(pack(*ROWS)), expected, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("family", PLAIN_FAMILIES)
def test_the_plain_path_has_transformers_states_without_the_last_layers(tiny, family):
    expected = transformers_states(tiny(family), TAPS)
    torch.testing.assert_close(plain_target(tiny(family))(pack(*ROWS)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "layout"), [("gpt_oss", None), ("qwen3_5_moe", None), *QUANTIZED[3:]])
def test_fp8_matmuls_prove_themselves(tmp_path, uncompiled, family, layout):
    folder = save_family(tmp_path / "source", family, initializer_range=0.02)
    plain = plain_target(save_quantized(folder, tmp_path, layout)[0] if layout else folder)
    expected = plain(pack(*ROWS))
    notes = []
    states = ParityCheck(notes.append, in_fp8=True).choose_target(plain, [SOUND], pack(*ROWS))(pack(*ROWS))
    assert notes[-1].text == "tuned in fp8"
    assert 0.99 < cosine_similarity(states, expected).mean() < 0.999999


def test_random_weights_take_the_tuned_path_however_they_amplify_rounding_if_it_is_finite(tiny, uncompiled):
    def takes_tuned_path(factor):
        plain = plain_target(tiny("gpt_oss"))
        kernels = replace(SOUND, attend=lambda *arguments: factor * SOUND.attend(*arguments))
        return ParityCheck(print, random_weights=True).choose_target(plain, [kernels], pack(*ROWS)) is not plain

    assert takes_tuned_path(factor=2)
    assert not takes_tuned_path(factor=torch.nan)


def test_a_weight_that_is_stored_in_fp8_by_channel_is_not_rounded_again(tiny, uncompiled):
    linear = load_model(tiny("llama", "fp8-channel")[0], torch.float32, CPU, layers=1).model.layers[0].mlp.up_proj
    projection = DequantizingLinear(linear)
    projection.quantize()
    torch.testing.assert_close(projection(torch.eye(64))[0], linear(torch.eye(64)), atol=0, rtol=1e-5)


@pytest.mark.parametrize("group_size", [2, 3])
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "qwen3_vl", "gemma3", "mistral3"])
def test_stages_in_turn_give_the_whole_targets_states(tiny, uncompiled, family, group_size):
    whole = plain_target(tiny(family), whole=True)
    rows = pack(*ROWS)
    paths = [lambda plain: plain] + [packed_target] * (family in TUNED_FAMILIES)
    for path in paths:
        states = None
        for layers in stage_layers(6, group_size):
            stage = Stage(layers, whole.target_layer_ids, hidden_size=64)
            model = load_model(tiny(family), torch.float32, CPU, layers.stop, first_layer=layers.start)
            assert sum(bool(list(layer.parameters())) for layer in model.get_decoder().layers) == len(layers)
            target = path(PlainTarget(model, stage.own_layer_ids))
            if states is None:
                states = target(rows)
            else:
                assert states.shape[1] == stage.input_width
                states = stage.with_earlier_taps(states, target(stage.resumed(rows, states)))
        torch.testing.assert_close(states, whole(rows), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize(("family", "layout", "expected_graphs"), [("gpt_oss", "mxfp4", 7), ("qwen3_next", "fp8", 9)])
def test_experts_compile_once_for_every_layer_and_every_length(tiny, monkeypatch, family, layout, expected_graphs):
    graphs = []

    def counting(graph, _inputs, **_options):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    plain = plain_target(tiny(family, layout)[0])
    plain(pack(row(3)))  # as the parity check does first
    tuned = packed_target(plain)
    for rows in pack(row(30), row(9)), pack(row(3)), pack(row(64)):
        torch.testing.assert_close(tuned(rows), plain(rows), atol=5e-4, rtol=1e-3)
    assert len(graphs) == expected_graphs


def test_a_quantized_checkpoint_trains_as_its_dequantized_values_do(tiny, tmp_path):
    def losses(folder):
        job = make_job(tmp_path / folder.name, folder, ROWS, epochs=2)
        return [step.loss for step in of_kind(work(job), Stepped)]

    quantized, rounded = map(losses, tiny("gpt_oss", "mxfp4"))
    assert len(quantized) == 2
    assert quantized == pytest.approx(rounded, rel=1e-4)


def test_gemmas_soft_labels_come_from_its_capped_logits(tiny, tmp_path, monkeypatch):
    seen = []
    from_states = SoftLabels.from_states
    monkeypatch.setattr(SoftLabels, "from_states", lambda *given: seen.append(from_states(*given)) or seen[-1])
    work(make_job(tmp_path, tiny("gemma4"), [row(12)], epochs=1, recipe="draftpod"))
    sampling = RECIPES["draftpod"].soft_labels
    logits = transformers_model(tiny("gemma4"))(input_ids=torch.from_numpy(pack(row(12)).tokens)[None]).logits[0]
    expected = (logits.topk(sampling.top_k).values / sampling.temperature).softmax(-1)
    distances = torch.cdist(seen[0].probs.sort().values, expected.sort().values)  # to those of each position
    assert distances.amin(1).max() < 1e-3
