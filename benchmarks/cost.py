"""What does the default recipe accept and cost, against `--recipe draftpod`? Needs a GPU.

    python -m benchmarks.cost ANSWERS FOLDER [--seeds 0 1] [--old-batch-sizes 32] [--shape MODEL] [--serve]

ANSWERS is a run that holds a small target's answers. Both recipes train on them, side by side. With --shape, `bench
train` then times the default on that model's shape, which gives the hours of a job of 2B tokens. With --serve, SGLang
serves a drafter of each recipe in turn, the old one of the first batch size. Whatever is already in FOLDER is kept.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.served import Commands
from benchmarks.verdict import verdict
from draftpod.plan.workload import TYPICAL_TOKENS
from draftpod.settings import Settings
from draftpod.settings.recipes import RECIPES

# With so few evaluations the last weights win, and the held-out rows choose next to nothing.
TRAINING = (
    "--draft-layers 3 --precision bf16 --holdout 256 --eval-steps 1000000 --no-early-stopping --quality-gate report"
)
TRAININGS_AT_ONCE = 3  # that many keep the card busy
OLD_RECIPE = "--recipe draftpod --anchors 64"  # in rows of about 270 tokens, these stand for 512 in rows of 2,048
OLD_BLOCK_SIZE = RECIPES["draftpod"].block_size  # longer blocks accept more, so both are judged at this size
MIN_RELATIVE_ACCEPTANCE = 0.99
MAX_HOURS = 153  # a third of the old recipe's, for Qwen3.6-27B on an H200
COMPARED_STREAMS = (1, 32)


def reference_hours(commands: Commands, model: str) -> float:
    rate = commands.result("speed", f"bench train --model {model} --random-weights")["tokens_per_second"]
    return float(Settings().epochs * TYPICAL_TOKENS / rate / 3600)


def best_served_rates(commands: Commands, name: str) -> dict[int, float]:
    """Returns the drafter's tokens a second at its best block size, for each number of streams."""
    words = f"bench serve {commands.folder / name} --block-sizes 8,16 --measure-seconds 5"
    results: list[dict[str, Any]] = commands.result(f"served-{name}", words)["results"]
    drafted = [one for one in results if one["drafter"].startswith("dflash")]
    return {
        streams: max(one["tokens_per_second"] for one in drafted if one["streams"] == streams)
        for streams in COMPARED_STREAMS
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", default=["0", "1"])
    parser.add_argument("--old-batch-sizes", nargs="+", default=["32"])
    parser.add_argument("--shape")
    parser.add_argument("--serve", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    commands = Commands(options.folder)
    recipes = {f"old-{size}": f"{OLD_RECIPE} --batch-size {size}" for size in options.old_batch_sizes} | {"new": ""}

    def train(name: str, seed: str) -> float:
        words = f"train {options.folder / f'{name}-{seed}'} --data {options.answers} --seed {seed} {TRAINING}"
        trained = commands.result(f"{name}-{seed}", f"{words} {recipes[name]}")
        acceptance = float(trained["acceptance_length"])
        if name == "new":
            print(f"{name}, seed {seed}, in its own blocks: {acceptance:.3f}", flush=True)
            words = f"eval {options.folder / f'{name}-{seed}'} --served-block-size {OLD_BLOCK_SIZE}"
            acceptance = float(commands.result(f"eval-{name}-{seed}", words)["acceptance_length"])
        print(f"{name}, seed {seed}, in blocks of {OLD_BLOCK_SIZE}: {acceptance:.3f}", flush=True)
        return acceptance

    with ThreadPoolExecutor(TRAININGS_AT_ONCE) as pool:
        trainings = {name: [pool.submit(train, name, seed) for seed in options.seeds] for name in recipes}
    means = {name: fmean(one.result() for one in seeds) for name, seeds in trainings.items()}
    new = means.pop("new")
    best_old = max(means, key=means.__getitem__)
    share = new / means[best_old]
    checks = [
        verdict(share >= MIN_RELATIVE_ACCEPTANCE, f"{new:.3f} is {share:.1%} of {best_old}'s {means[best_old]:.3f}")
    ]

    if options.shape:
        hours = reference_hours(commands, options.shape)
        checks.append(verdict(hours <= MAX_HOURS, f"2B tokens take {hours:.0f} hours on this card"))
    if options.serve:
        served = "new", f"old-{options.old_batch_sizes[0]}"
        new_rates, old_rates = (best_served_rates(commands, f"{name}-{options.seeds[0]}") for name in served)
        for streams in COMPARED_STREAMS:
            rates = f"{new_rates[streams]:,.0f} against {old_rates[streams]:,.0f} tok/s"
            checks.append(verdict(new_rates[streams] >= old_rates[streams], f"served at {streams}: {rates}"))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
