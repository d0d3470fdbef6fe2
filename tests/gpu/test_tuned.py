"""The real kernels, compiled, against the plain path."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from draftpod.train.drafter.attention import BLACKWELL_TILES
from draftpod.train.drafter.backend import Backend
from draftpod.train.drafter.cross_entropy import Fp8Head
from draftpod.train.drafter.model import RMSNorm
from draftpod.train.ops import fp8
from draftpod.train.ops.embedding_bag import embedding_bag, tuned_embedding_bag
from draftpod.train.ops.utils import compile_for_any_length
from draftpod.train.target.fp8_layers import quantize_layers
from draftpod.train.target.kernels import installed_kernels
from draftpod.train.target.packed import PackedTarget
from draftpod.train.target.projections import fuse_projections
from draftpod.train.worker.distributed import DistContext
from draftpod.train.worker.optimizer import Optimizer
from draftpod.train.worker.parity_check import ParityCheck
from examples.toy_model import save_toy_model
from tests.support.training import TAPS, drafter_shape, gradient, make_job, pack, plain_drafter_step, plain_target, row

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.03}


def varying_packs(steps):
    rng = np.random.default_rng(0)
    yield pack(row(5), row(200), row(700))
    yield pack(row(40, anchors=[2, 20, 38]))
    for step in range(steps - 2):
        yield pack(*(row(int(length)) for length in rng.integers(4, 330, size=1 + step % 3)))


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch._dynamo.reset()


@pytest.mark.parametrize("family", ["llama", "qwen3", "hybrid"])
def test_the_packed_target_equals_rows_alone_and_compiles_once(tmp_path, family):
    deltas = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if family == "hybrid" else {}
    plain = plain_target(save_toy_model(tmp_path, family, **SIZES | deltas), torch.bfloat16, GPU, whole=True)
    fuse_projections(plain.model)
    tuned = PackedTarget(plain.model, plain.target_layer_ids, installed_kernels()[0])
    for step, rows in enumerate(varying_packs(12)):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert cosine_similarity(tuned(rows).float(), plain(rows).float()).min() > 0.995


def test_the_target_in_fp8_stays_close_and_compiles_once(tmp_path):
    folder = save_toy_model(tmp_path, "hybrid", **SIZES, linear_key_head_dim=128, linear_value_head_dim=128)
    plain, narrow = (plain_target(folder, torch.bfloat16, GPU) for _ in range(2))
    fuse_projections(narrow.model)
    tuned = PackedTarget(narrow.model, TAPS, installed_kernels()[0])
    quantize_layers(tuned, skip=[2])
    for step, rows in enumerate(varying_packs(12)):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert cosine_similarity(tuned(rows).float(), plain(rows).float()).mean() > 0.98


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_the_tuned_drafter_learns_the_same_in_fifty_steps_with_no_recompile(tmp_path, precision):
    dtype, in_fp8 = torch.float16 if precision == "fp16" else torch.bfloat16, precision == "fp8"
    target = plain_target(save_toy_model(tmp_path, **SIZES), dtype, GPU, whole=True)
    plain = plain_drafter_step(target, drafter_shape(tmp_path, block_size=16, window=100, layers=3))
    tuned = replace(
        plain,
        backend=Backend.tuned(
            chunk_anchors=256,
            block_size=16,
            pack_tokens=1024,
            fp8_head=Fp8Head.quantize(plain.head) if in_fp8 else None,
        ),
    )
    for step, rows in enumerate(varying_packs(50)):
        states = target(rows)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss, ours = gradient(tuned, rows, states)
        expected_loss, theirs = gradient(plain, rows, states)
        assert float(loss) == pytest.approx(float(expected_loss), rel=0.02 if in_fp8 else 0.005)
        assert (ours - theirs).norm() < (0.35 if in_fp8 else 0.05) * theirs.norm()


def test_blackwells_tile_candidates_agree_with_the_plain_path_and_are_timed(tmp_path):
    target = plain_target(save_toy_model(tmp_path, **SIZES), torch.bfloat16, GPU, whole=True)
    plain = plain_drafter_step(target, drafter_shape(tmp_path, block_size=16))
    candidates = {name: Backend.tuned(256, 16, 1024, None, options) for name, options in BLACKWELL_TILES.items()}
    rows, notes = pack(row(200)), []
    chosen = ParityCheck(notes.append).choose_drafter(plain, candidates, rows, target(rows))
    print(*notes, sep="\n")
    assert [note.text for note in notes[:-1]] == [f"tuned, with {name}" for name in candidates]
    assert chosen.backend is candidates[notes[-1].text.removeprefix("fastest with ")]


@pytest.mark.parametrize("dtype", [fp8.E4M3, fp8.E5M2])
@pytest.mark.parametrize("shape", [(16, 16), (144, 400), (1024, 256)])
def test_the_cast_in_tiles_gives_the_plain_casts_bytes(shape, dtype):
    matrix, scale = torch.randn(shape).bfloat16(), torch.tensor(2.0**-8)
    matrix[3, 5] = -1000  # past the largest value
    expected = fp8.cast_and_transpose(matrix, scale, dtype)
    for ours, theirs in zip(fp8.cast_and_transpose(matrix.to(GPU), scale.to(GPU), dtype), expected, strict=True):
        assert ours.is_contiguous()
        assert torch.equal(ours.cpu().view(torch.uint8), theirs.view(torch.uint8))


def test_a_short_chunk_after_a_long_one_is_not_compiled_again():
    norm, forward = RMSNorm(1024, 1e-6).to(GPU), compile_for_any_length(RMSNorm.forward)
    for step, slots in enumerate([32768, 512, 8192]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            forward(norm, torch.randn(slots, 1024, device=GPU, requires_grad=True)).square().sum().backward()
    assert norm.weight.grad.isfinite().all()


def test_a_step_never_waits_for_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # as the supervisor would
    folder = save_toy_model(tmp_path / "model", "hybrid", **SIZES, linear_key_head_dim=128, linear_value_head_dim=128)
    plain = plain_target(folder, torch.bfloat16, GPU, whole=True)
    drafter_step = plain_drafter_step(plain, drafter_shape(folder, block_size=16, window=100, layers=3))
    drafter_step = replace(drafter_step, backend=Backend.tuned(256, 16, 1024, Fp8Head.quantize(drafter_step.head)))
    fuse_projections(plain.model)
    target = PackedTarget(plain.model, plain.target_layer_ids, installed_kernels()[0])
    quantize_layers(target)
    optimizer = Optimizer(
        drafter_step.drafter, DistContext(make_job(tmp_path / "job", folder, [row(20)])), drafter_step.recipe
    )
    try:
        for step, rows in enumerate(varying_packs(4)):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            outcome = optimizer.step(
                drafter_step.forward_backward(rows, target(rows), optimizer.loss_scale), 100.0, 1e-4
            )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outcome.isfinite().all()


@pytest.mark.parametrize("width", [960, 5120])
def test_the_tuned_embedding_bag_equals_torchs(width):
    rng = torch.Generator().manual_seed(0)
    indices = torch.randint(500, (77, 21), generator=rng)
    table, weights = torch.randn(500, width, generator=rng).bfloat16(), torch.randn(77, 21, generator=rng)
    ours = tuned_embedding_bag(indices.to(GPU), table.to(GPU), weights.to(GPU))
    torch.testing.assert_close(ours.cpu(), embedding_bag(indices, table.float(), weights).bfloat16())
