"""Which route gives a target's hidden states fastest? Needs a GPU and, for three of the routes, SGLang.

    python -m benchmarks.target_routes MODEL [--routes ROUTE...] [--row-tokens 2048] [--rows-per-pack 4]

MODEL needs only its config.json. `transformers` is the plain path, with grouped experts. `packed` is the tuned path,
in bf16 and then in fp8. `sglang` and `sglang-fp8` are a server's prefill, and `sglang-states` the first of those when
it returns the tapped states. Each rate is the fastest of three passes.
"""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import requests
import torch

from benchmarks.verdict import verdict
from draftpod.errors import DraftpodError
from draftpod.generate.engines.sglang_server import RANDOM_WEIGHTS, loopback_env
from draftpod.machine.child import Child, python_module
from draftpod.model.drafter_shape import DrafterShape
from draftpod.model.files import ModelFiles, find_model
from draftpod.model.target.shape import TargetShape
from draftpod.model.target.weights import load_model
from draftpod.settings import RecipeSettings
from draftpod.train.dataset.batches import Pack, anchor_everywhere
from draftpod.train.dataset.corpus import Example
from draftpod.train.target.fp8_layers import quantize_layers
from draftpod.train.target.kernels import installed_kernels
from draftpod.train.target.packed import PackedTarget
from draftpod.train.target.projections import fuse_projections
from draftpod.train.target.reference import PlainTarget, TargetForward
from draftpod.train.worker.calibration import MAX_PACKS, calibrate
from tests.support.minio import free_port

ROUTES = ("sglang", "sglang-fp8", "sglang-states", "transformers", "packed")
PASSES = 3
PREFILL_ONLY = ["--disable-radix-cache", "--disable-decode-cuda-graph", "--max-running-requests", "16"]
Rate = tuple[str, float]


def own_rates(folder: Path, layer_ids: tuple[int, ...], rows: np.ndarray, routes: list[str]) -> Iterator[Rate]:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    anchored = [anchor_everywhere(Example((0, index), row.astype(np.int32), 2)) for index, row in enumerate(rows)]
    packs = [Pack(anchored[index::MAX_PACKS]) for index in range(MAX_PACKS)]

    def rate_of(target: TargetForward) -> float:
        return max(calibrate(target, packs, device).tokens_per_second for _ in range(PASSES))

    model = load_model(folder, torch.bfloat16, device, random_weights=True)
    if "transformers" in routes:
        yield "transformers", rate_of(PlainTarget(model, layer_ids))
    if "packed" in routes:
        fuse_projections(model)
        target = PackedTarget(model, layer_ids, installed_kernels()[0])
        yield "packed, bf16", rate_of(target)
        quantize_layers(target)
        yield "packed, fp8", rate_of(target)


def write_config_for_sglang(model: ModelFiles, folder: Path) -> None:
    """Copies the config. SGLang places a hybrid's attention layers by their interval, and ignores `layer_types`."""
    config = model.read_config()
    text_config = config.get("text_config", config)
    if "linear_attention" in text_config.get("layer_types", ()):
        text_config["full_attention_interval"] = text_config["layer_types"].index("full_attention") + 1
    (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def sglang_server(model: ModelFiles, flags: list[str]) -> Iterator[str]:
    """Yields the URL of a server with random weights, once it is ready."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with TemporaryDirectory() as folder:
        write_config_for_sglang(model, Path(folder))
        arguments = ["--model-path", folder, "--port", str(port), *RANDOM_WEIGHTS, *PREFILL_ONLY, *flags]
        command = python_module("sglang.launch_server", *arguments)
        with Child(command, Path(folder, "log"), loopback_env(Path(folder))) as server:
            try:
                while not is_ready(url):
                    if server.exit_code is not None:
                        raise DraftpodError(f"SGLang did not start.\n{server.log_tail(40)}")
                    time.sleep(0.5)
                yield url
            except requests.RequestException as error:
                raise DraftpodError(f"{error}\n{server.log_tail(40)}") from None


def is_ready(url: str) -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/ready").ok
    return False


def prefill_rate(url: str, rows: np.ndarray, returns_states: bool) -> float:
    """Times the fastest request. The reply is received, and not parsed."""
    body = {"input_ids": rows.tolist(), "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    seconds = []
    for _ in range(PASSES):
        start = time.monotonic()
        requests.post(f"{url}/generate", json=body | {"return_hidden_states": returns_states}).raise_for_status()
        seconds.append(time.monotonic() - start)
    return rows.size / min(seconds)


def sglang_rate(route: str, model: ModelFiles, taps: tuple[int, ...], rows: np.ndarray, flags: list[str]) -> float:
    returns_states = route == "sglang-states"
    if route == "sglang-fp8":
        flags = ["--quantization", "fp8", *flags]
    if returns_states:
        flags = ["--speculative-algorithm", "DFLASH", "--enable-return-aux-hidden-states", *flags]
        flags += ["--return-aux-hidden-state-layer-ids", *map(str, taps)]
        rows = rows[:1]  # the JSON of one row's states has hundreds of megabytes
    with sglang_server(model, flags) as url:
        return prefill_rate(url, rows, returns_states)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--row-tokens", type=int, default=2048)
    parser.add_argument("--rows-per-pack", type=int, default=4)
    parser.add_argument("--sglang-args", type=shlex.split, default=[])
    options = parser.parse_args()
    model = find_model(options.model)
    target = TargetShape.from_model(model)
    taps = DrafterShape.for_target(target, RecipeSettings(), mask_token=0).target_layer_ids
    row_count = MAX_PACKS * options.rows_per_pack
    rows = np.random.default_rng(0).integers(target.vocab_size, size=(row_count, options.row_tokens))
    rates = {}
    checks = []

    def record(route: str, rate: float) -> None:
        rates[route] = rate
        print(f"{route:14} {rate:10,.0f} tok/s", flush=True)

    # The servers go first, since this process keeps its GPU memory.
    for route in (route for route in options.routes if route.startswith("sglang")):
        try:
            record(route, sglang_rate(route, model, taps, rows, options.sglang_args))
        except DraftpodError as error:
            checks.append(verdict(False, f"{route} runs: {error}"))
    if {"transformers", "packed"} & set(options.routes):
        for route, rate in own_rates(model.folder, (*taps, target.layers - 1), rows, options.routes):
            record(route, rate)
    if "packed" in options.routes:
        fastest = max(rates, key=rates.__getitem__)
        checks.append(verdict(fastest.startswith("packed"), f"the fastest route is {fastest}"))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
