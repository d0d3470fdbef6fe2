"""Does a run end with a served speed-up, and does `eval` agree with SGLang? Needs a GPU and SGLang.

    python -m benchmarks.served FOLDER MODEL PROMPTS_JSONL [--table-only]

`draftpod run` takes the model from prompts to a served table, and the paper's recipe trains on the same answers. Each
drafter is evaluated and served at temperature 1 on the held-out prompts, and greedily on the file's last prompts. It
all shares the card, so the acceptance lengths count and the rates do not. Whatever is already in FOLDER is kept.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from benchmarks.verdict import verdict
from draftpod.run import paths

TRAINED_PROMPTS = 3584
UNSEEN_PROMPTS = 128
TOLERANCE = 0.03
SAMPLED = "--temperature 1 --top-p 0.95 --top-k 20"
LOAD = "--block-sizes 8 --streams 48 --measure-seconds 40"
ANSWERS = "--max-new-tokens 256"
RECIPE = "--epochs 2 --batch-size 8 --draft-layers 3 --block-size 8 --anchors 192 --holdout 512"
LENIENT = "--quality-gate report"  # so small a target often loops
SHARING = "--sglang-args=--max-total-tokens=150000"  # or each server would take the card's memory


class Commands:
    def __init__(self, folder: Path, program: Sequence[str] = ("draftpod",)) -> None:
        self.folder = folder
        self._program = program

    def call(self, name: str, words: str) -> subprocess.CompletedProcess[str]:
        with (self.folder / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", *self._program, *words.split(), "--json"]
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=log, text=True)

    def result(self, name: str, words: str) -> Any:
        kept = self.folder / f"{name}.json"
        if not kept.exists():
            if (finished := self.call(name, words)).returncode:
                sys.exit(f"{name} failed:\n{(self.folder / f'{name}.log').read_text()[-3000:]}")
            kept.write_text(finished.stdout)
        return json.loads(kept.read_text())


def wait_for(path: Path, writer: Future[Any]) -> None:
    while not path.exists():
        if writer.done():
            writer.result()
        time.sleep(0.5)


def is_renamed_tensor_caught(commands: Commands, inputs: str) -> bool:
    copy = shutil.copytree(
        commands.folder / "draftpod" / paths.DRAFTER, commands.folder / "renamed", dirs_exist_ok=True
    )
    tensors = load_file(copy / "model.safetensors")
    tensors["model.fc.weight"] = tensors.pop("fc.weight")
    save_file(tensors, copy / "model.safetensors")
    outcome = commands.call("renamed", f"bench serve {inputs} --drafter {copy}")
    return outcome.returncode == 2 and "does not load" in (commands.folder / "renamed.log").read_text()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--table-only", action="store_true")
    options = parser.parse_args()
    folder = options.folder
    folder.mkdir(exist_ok=True)
    commands = Commands(folder)
    unseen = folder / "unseen.jsonl"
    unseen.write_text("".join(options.prompts.read_text().splitlines(keepends=True)[-UNSEEN_PROMPTS:]))
    on_unseen = f"--model {options.model} --prompts {unseen} {ANSWERS} {SHARING}"

    with ThreadPoolExecutor(16) as pool:
        inputs = f"--model {options.model} --prompts {options.prompts} --limit {TRAINED_PROMPTS} {ANSWERS} {SHARING}"
        words = f"run {folder / 'draftpod'} {inputs} {SAMPLED} {RECIPE} {LENIENT} --serve-minutes 10"
        trainings = {"draftpod": pool.submit(commands.result, "draftpod", words)}
        wait_for(folder / "draftpod" / paths.GENERATED, trainings["draftpod"])

        def drafter(recipe: str) -> Path:
            wait_for(folder / recipe / paths.TRAINED, trainings[recipe])
            return folder / recipe

        def acceptance(command: str, recipe: str, sampling: str) -> float:
            source = str(drafter(recipe))
            if sampling == "greedy":
                greedy_answers.result()
                source = f"{folder / 'greedy'} --drafter {source}"
            words = f"eval {source}" if command == "eval" else f"bench serve {source} {LOAD} {SHARING}"
            return commands.result(f"{command}-{recipe}-{sampling}", words)["acceptance_length"]

        pairs = {}
        if not options.table_only:
            words = f"train {folder / 'paper'} --data {folder / 'draftpod'} --recipe paper {RECIPE} {LENIENT}"
            trainings["paper"] = pool.submit(commands.result, "paper", words)
            words = f"generate {folder / 'greedy'} {on_unseen} --temperature 0 {LENIENT}"
            greedy_answers = pool.submit(commands.result, "greedy", words)
            for case in itertools.product(trainings, ("greedy", "sampled")):
                pairs[case] = pool.submit(acceptance, "eval", *case), pool.submit(acceptance, "serve", *case)
        report = trainings["draftpod"].result()["serving"]

    print((folder / "draftpod" / paths.DRAFTER_CARD).read_text().partition("## How it was made")[0])
    checks = [
        verdict(bool(report) and not report["failures"], "the run ends with every server measured"),
        verdict(is_renamed_tensor_caught(commands, on_unseen), "an export with one tensor renamed is caught"),
    ]
    for (recipe, sampling), (by_eval, by_sglang) in pairs.items():
        error = by_eval.result() / by_sglang.result() - 1
        figures = f"eval {by_eval.result():.3f}, SGLang {by_sglang.result():.3f}, {error:+.1%}"
        checks.append(verdict(abs(error) <= TOLERANCE, f"{recipe}, {sampling}: {figures}"))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
