"""What does the default recipe accept and cost, against `--recipe draftpod`? Needs a GPU.

    python -m benchmarks.cost ANSWERS FOLDER [--seeds 0 1] [--old-batch-sizes 32] [--shape MODEL] [--serve]

ANSWERS is a run that holds a small target's answers. Both recipes train on them in turn, as `benchmarks.quick`
does it. With --shape, `bench train` then times the default on that model's shape, which gives the hours of a job of 2B
tokens. With --serve, SGLang serves a drafter of each recipe in turn, the old one of the first batch size. Whatever is
already in FOLDER is kept, the target's states too: 14 GB for 2M tokens of SmolLM2-135M.
"""

import argparse
import asyncio
import sys
from pathlib import Path
from statistics import fmean

from benchmarks.served import Commands
from benchmarks.served_in_turn import SECONDS_BY_STREAMS, Load, served_rates
from benchmarks.verdict import verdict
from draftpod.plan.workload import TYPICAL_TOKENS
from draftpod.serve.variants import BLOCK_SIZES
from draftpod.settings import Settings
from draftpod.settings.recipes import RECIPES

TRAINING = "--draft-layers 3 --precision bf16 --holdout 256 --no-early-stopping --quality-gate report --serve-minutes 0"
LONGEST_ROW = 512
OLD_RECIPE = "--recipe draftpod --anchors 64"  # in rows of about 270 tokens, these stand for 512 in rows of 2,048
OLD_BLOCK_SIZE = RECIPES["draftpod"].block_size  # longer blocks accept more, so both are judged at this size
MIN_RELATIVE_ACCEPTANCE = 0.99
MAX_HOURS = 153  # a third of the old recipe's, for Qwen3.6-27B on an H200


def recipe_name(old_batch_size: int | None) -> str:
    return f"old-{old_batch_size}" if old_batch_size else "new"


def train(commands: Commands, answers: str, old_batch_size: int | None, seed: int) -> float:
    """Trains the old recipe at this batch size, or else the default. Returns the acceptance in the old block size."""
    name = f"{recipe_name(old_batch_size)}-{seed}"
    words = f"train {commands.folder / name} --data {answers} --seed {seed} {TRAINING}"
    if old_batch_size:
        # A step is replayed as a CUDA graph only if it is one pack.
        words += f" {OLD_RECIPE} --batch-size {old_batch_size} --pack-tokens {old_batch_size * LONGEST_ROW}"
    result = commands.result(name, words)
    if not old_batch_size:
        print(f"{name}, in its own blocks: {result['acceptance_length']:.3f}", flush=True)
        result = commands.result(f"eval-{name}", f"eval {commands.folder / name} --served-block-size {OLD_BLOCK_SIZE}")
    print(f"{name}, in blocks of {OLD_BLOCK_SIZE}: {result['acceptance_length']:.3f}", flush=True)
    return float(result["acceptance_length"])


def reference_hours(commands: Commands, model: str) -> float:
    rate = commands.result("speed", f"bench train --model {model} --random-weights")["tokens_per_second"]
    return float(Settings().epochs * TYPICAL_TOKENS / rate / 3600)


def served_checks(new: Path, old: Path) -> list[bool]:
    """Compares the two drafters under each load, each at the block size that serves it best."""
    rates = asyncio.run(served_rates([new, old]))
    checks = []
    for streams in SECONDS_BY_STREAMS:
        new_rate, old_rate = (max(rates[Load(run, size, streams)] for size in BLOCK_SIZES) for run in (new, old))
        checks.append(
            verdict(new_rate >= old_rate, f"{streams} at once: {new_rate:,.0f} against {old_rate:,.0f} tok/s")
        )
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--old-batch-sizes", type=int, nargs="+", default=[32])
    parser.add_argument("--shape")
    parser.add_argument("--serve", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    commands = Commands(options.folder, ["benchmarks.quick", str(options.folder / "states")])

    def mean_acceptance(old_batch_size: int | None) -> float:
        return fmean(train(commands, options.answers, old_batch_size, seed) for seed in options.seeds)

    new = mean_acceptance(None)
    means = {recipe_name(size): mean_acceptance(size) for size in options.old_batch_sizes}
    best_old = max(means, key=means.__getitem__)
    share = new / means[best_old]
    checks = [
        verdict(share >= MIN_RELATIVE_ACCEPTANCE, f"{new:.3f} is {share:.1%} of {best_old}'s {means[best_old]:.3f}")
    ]

    if options.shape:
        hours = reference_hours(Commands(options.folder), options.shape)
        checks.append(verdict(hours <= MAX_HOURS, f"2B tokens take {hours:.0f} hours on this card"))
    if options.serve:
        names = recipe_name(None), recipe_name(options.old_batch_sizes[0])
        checks += served_checks(*(options.folder / f"{name}-{options.seeds[0]}" for name in names))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
