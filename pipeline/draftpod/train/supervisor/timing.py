"""Times real training steps, in a job that saves nothing."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from draftpod.console import Progress
from draftpod.plan.train_plan import TrainPlan
from draftpod.train.protocol.events import Profiled, Ready, Stepped
from draftpod.train.protocol.job import WorkerJob
from draftpod.train.supervisor.attempts import Attempts


class Timing(NamedTuple):
    """The training steps that were timed, and their profile if one was taken."""

    steps: list[Stepped]
    """Those after the warm-up."""
    profile: Profiled | None


def time_steps(attempts: Attempts, make_job: Callable[[TrainPlan, int], WorkerJob], count: int) -> Timing:
    """Times `count` steps after the warm-up. `make_job` is given the plan and the number of steps."""
    done: list[Stepped] = []
    profile = None
    with closing(attempts.events(lambda plan: make_job(plan, plan.warm_up_steps + count))) as events:
        ready = next(event for event in events if isinstance(event, Ready))
        with Progress("timing", "step", ready.total_steps) as progress:
            for event in events:
                match event:
                    case Ready():
                        progress.restart(0)
                        done.clear()
                    case Stepped():
                        progress.advance(event.tokens, "skipped" if event.loss is None else "")
                        done.append(event)
                    case Profiled():
                        profile = event
    return Timing(done[-count:], profile)


def tokens_per_second(steps: list[Stepped]) -> float:
    return sum(step.tokens for step in steps) / sum(step.seconds for step in steps)
