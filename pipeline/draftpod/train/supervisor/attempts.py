"""Runs a job on this machine: checks the host, calibrates, plans, and tries again where that can cure a failure."""

import time
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Literal

from draftpod.console import say
from draftpod.errors import DraftpodError, UnfitHostError, UserError
from draftpod.machine.cluster import Cluster
from draftpod.machine.probe import refresh_gpu_memory
from draftpod.plan.rates import Rates, chunk_efficiency
from draftpod.plan.reason import print_reasons
from draftpod.plan.train import PlanFeedback, plan_training
from draftpod.plan.train_plan import TrainPlan
from draftpod.plan.workload import Workload
from draftpod.train.protocol.events import Event, Timed
from draftpod.train.protocol.job import Fp8RefusedError, WorkerJob
from draftpod.train.supervisor.interruption import save_on_interrupt
from draftpod.train.supervisor.launcher import OutOfMemoryError, WorkerLostError, launch_workers
from draftpod.workspace import Workspace

MAX_ATTEMPTS = 4
REGROUP_SECONDS = 5  # for the other nodes to end their side of the last try


class Attempts:
    """Plans a job and runs it, again with a new plan where that can cure a failure."""

    def __init__(
        self, workspace: Workspace, workload: Workload, cluster: Cluster, feedback: PlanFeedback | None = None
    ) -> None:
        """Refuses a job that cannot fit. Nothing is started yet."""
        self._workspace = workspace
        self._workload = workload
        self._cluster = cluster
        self._feedback = feedback or PlanFeedback()
        self.plan = self._make_plan()
        self._printed_plan: TrainPlan | None = None

    def events(
        self, make_job: Callable[[TrainPlan], WorkerJob], resumed: Callable[[WorkerJob], WorkerJob] = lambda job: job
    ) -> Generator[Event]:
        """Yields the events of each attempt in turn. Each begins with Ready. Closing the generator ends the job."""
        workspace = self._workspace
        workspace.check_host(uses_gpus=self.plan.device == "cuda", uses_collectives=len(self.plan.arrangement.gpus) > 1)
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            try:
                self._replan()
                job = make_job(self.plan)
                if self._should_calibrate(job):
                    self._feedback = replace(self._feedback, rates=self._calibrate(job))
                    self._replan()
                job = resumed(make_job(self.plan))
                with launch_workers(job, workspace.machine, workspace.kernel_cache_env()) as events:
                    yield from save_on_interrupt(job, events)
                return
            except OutOfMemoryError as error:
                if not attempts_left:
                    raise UnfitHostError(
                        f"{error}\nSo it went with {MAX_ATTEMPTS} ever smaller plans. Use a larger host."
                    ) from None
                say("memory", "trying a smaller plan", str(error))
                self._feedback = self._feedback.after_overflow(error.on_gpu)
            except WorkerLostError as error:
                if not attempts_left:
                    raise
                say("train", "starting again", str(error))
            except Fp8RefusedError as error:
                if not attempts_left:
                    raise
                self._feedback = replace(self._feedback, rates=None, fp8_refusal=str(error))
            except (UserError, UnfitHostError):
                raise
            except DraftpodError as error:
                # From here, another node's lack of memory looks like any other failure. That node will try again.
                if self._cluster.nodes == 1 or not attempts_left:
                    raise
                say("nodes", "meeting again", str(error))
            if self._cluster.nodes > 1:
                time.sleep(REGROUP_SECONDS)

    def _make_plan(self) -> TrainPlan:
        machine = refresh_gpu_memory(self._workspace.machine)
        return plan_training(machine, self._workload, self._workspace.settings, self._feedback, self._cluster.nodes)

    def _replan(self) -> None:
        """Plans anew, and prints only the choices that have changed."""
        self.plan = self._make_plan()
        print_reasons(
            reason for reason in self.plan.reasons if not self._printed_plan or reason not in self._printed_plan.reasons
        )
        self._printed_plan = self.plan

    def _should_calibrate(self, job: WorkerJob) -> bool:
        # One process alone has no layout to choose and nobody to warm the caches for.
        several = len(self.plan.arrangement.processes) > 1
        return several and self.plan.device == "cuda" and job.task == "train" and self._feedback.rates is None

    def _calibrate(self, job: WorkerJob) -> Rates:
        """Measures the rates of a target GPU and of a drafter GPU."""
        say("measure", "the target, then the drafter", "one process alone, which also warms the compile caches")
        target = self._time_alone(job, "calibrate_target", job.plan.target_gpus[0])
        drafter = self._time_alone(job, "calibrate_drafter", job.plan.drafter_gpus[0])
        say("measure", f"{target:,.0f} and {drafter:,.0f} tok/s", "for a target GPU and a drafter GPU")
        return Rates(target=target, drafter=drafter / chunk_efficiency(job.plan.chunk_anchors * job.drafter.block_size))

    def _time_alone(self, job: WorkerJob, task: Literal["calibrate_target", "calibrate_drafter"], gpu: int) -> float:
        """Times one GPU. Of a target that several share, it runs the first stage and scales the rate to all layers."""
        placement = {"layout": "shared", "target_gpus": (gpu,), "drafter_gpus": (gpu,), "target_group_size": 1}
        alone = job.plan.model_copy(update=placement)
        share = 1.0
        if task == "calibrate_target" and job.plan.target_group_size > 1:
            layers = job.plan.layers_of_stage(0)
            alone = alone.model_copy(update={"target_layer_ids": (layers[-1],)})
            share = len(layers) / (job.plan.target_layer_ids[-1] + 1)
        calibration = job.model_copy(update={"plan": alone, "cluster": Cluster(), "task": task})
        with launch_workers(calibration, self._workspace.machine, self._workspace.kernel_cache_env()) as events:
            (timed,) = (event for event in events if isinstance(event, Timed))
        return share * timed.tokens_per_second
