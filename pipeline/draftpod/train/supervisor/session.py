"""One start of training: checks the run, gives the workers their job, and hands their events to the run's writer."""

import itertools
import os
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TypeVar

from draftpod.console import Progress, counted, say
from draftpod.data.parts import write_rejects
from draftpod.errors import UserError
from draftpod.machine.cluster import Cluster
from draftpod.measurements import check_rate, record_rate
from draftpod.model.drafter_config import drafter_config
from draftpod.model.pretrained_drafter import absolute_location, fetch_export, provenance
from draftpod.model.speculation import Speculation
from draftpod.plan.checkpoints import CHECKPOINT_BYTES_PER_PARAMETER
from draftpod.plan.server.serving import ServeCommand, serving_spec
from draftpod.plan.train_plan import TrainPlan
from draftpod.plan.workload import Workload
from draftpod.retry import retry_through_outage
from draftpod.run import paths
from draftpod.run.completion import EARLY_ENDS, Trained, last_checkpoint_step
from draftpod.run.heartbeat import Heartbeat
from draftpod.run.lease import Lease
from draftpod.run.record import Run
from draftpod.settings import RecipeSettings, Settings
from draftpod.train.dataset.batches import steps_per_epoch
from draftpod.train.protocol.acceptance import samples_drafts
from draftpod.train.protocol.events import Evaluated, Event, Finished, Ready, Saved, Stepped
from draftpod.train.protocol.job import WorkerJob
from draftpod.train.recipe import peak_lr
from draftpod.train.supervisor.attempts import Attempts
from draftpod.train.supervisor.display import display
from draftpod.train.supervisor.evaluate import evaluate_export
from draftpod.train.supervisor.inputs import Inputs
from draftpod.train.supervisor.model_card import model_card
from draftpod.train.supervisor.output.checkpoint_store import fetch_checkpoint
from draftpod.train.supervisor.output.cost_meter import CostMeter
from draftpod.train.supervisor.output.export import reconcile_with_store
from draftpod.train.supervisor.output.run_writer import RunWriter
from draftpod.train.supervisor.progress import TrainingProgress, default_eval_steps
from draftpod.train.supervisor.schedule import resume_schedule
from draftpod.train.supervisor.timing import time_steps, tokens_per_second
from draftpod.train.supervisor.warm_start import WarmStart
from draftpod.workspace import Workspace

TRAIN_HOURS_TIMED_STEPS = 10
SHARE_SPENT_ON_STEPS = 0.95  # checkpoints and evaluations take the rest
EXPORT_WAIT_SECONDS = 3600  # that the other nodes wait for node 0 to finish the run
Result = TypeVar("Result")


class TrainSession:
    """Training on this node. Creating it makes every cheap check, and fetches no weights.

    It writes only what an earlier start left unsent, which has to go before the run is claimed anew.
    """

    def __init__(self, run: Run, inputs: Inputs, workspace: Workspace) -> None:
        settings = workspace.settings
        self.run = run
        self.inputs = inputs
        self.models = inputs.models
        self.workspace = workspace
        self.cluster = Cluster.detect(settings, os.environ)
        self.has_begun = run.has_begun("train")
        self.corpus = inputs.load_corpus(workspace.scratch)
        self._check_holdout()
        self.sampling = inputs.sampling()
        self.workload = self._workload()
        self.attempts = Attempts(workspace, self.workload, self.cluster)
        self.steps_per_epoch = steps_per_epoch(self.corpus, settings)
        self.settings = self._resolved_settings()
        growths = len(inputs.parts.growths)
        is_other_data = run.record.train.identity.get("data") != self.corpus.fingerprint
        if self.has_begun and is_other_data and inputs.source is run and len(run.record.train.earlier) < growths:
            run.grow("train", data=self.corpus.fingerprint)
        run.pin("train", data=self.corpus.fingerprint, drafter=self.models.drafter.model_dump(mode="json"))
        run.remember("train", self.settings)
        if self.cluster.is_writer:
            run.check_writable()
        self._resume_folder = workspace.scratch / "resume"
        self._warm_start = WarmStart(workspace, self.models)
        self._writer = RunWriter(run, workspace, CHECKPOINT_BYTES_PER_PARAMETER * self.models.drafter.parameters)
        if self.cluster.is_writer:
            self._writer.send_spool()

    def train(self, lease: Lease | None) -> Trained:
        """Trains to the run's last step. Only node 0 has the lease, and writes the run."""
        self._announce()
        if lease and not self._retry(lambda: last_checkpoint_step(self.run)):
            self._warm_start.fetch()  # before the target's weights are
        resumed = self._retry(
            lambda: resume_schedule(self.run, self.corpus, self.settings, self.inputs.parts, self.has_begun)
        )
        progress = resumed.progress or TrainingProgress.new(self._new_run_steps(), len(self.inputs.parts.growths))
        if self.inputs.source is self.run:
            progress = progress.replace(mean_answer=self.corpus.mean_answer)
        if lease and self.has_begun:
            progress = self._with_true_kept(progress)
        self.run.remember("train", self.settings.replace(epochs=progress.epochs(self.steps_per_epoch)))
        with closing(self._events(progress)) as events:
            ready = next(event for event in events if isinstance(event, Ready))  # a failed load changes nothing
            say("run", self.run.url, counted(ready.total_steps, "step"))
            bar = Progress("train", "step", ready.total_steps, ready.first_step)
            displayed = display(events, bar, self.attempts, self._check_rate, self._warm_start)
            if lease:
                self._retry(lambda: self._begin_run(progress, resumed.withdraws_request))
                return self._write_run(lease, progress, itertools.chain([ready], displayed), bar)
            for _ in displayed:
                pass
        return self.run.wait_for(paths.TRAINED, Trained, EXPORT_WAIT_SECONDS)

    def serve_command(self, block_size: int | None = None) -> ServeCommand | None:
        """Returns the command that serves the drafter, sized for this machine."""
        speculation = Speculation.with_drafter(self.models.drafter, block_size)
        spec = serving_spec(self.models.target, self.inputs.generation_settings(), speculation)
        return ServeCommand.sized_for(self.workspace.machine, self.models.files, spec)

    def _check_holdout(self) -> None:
        held_out = self.corpus.held_out_conversations
        if not len(self.corpus.training):
            conversations = counted(held_out, "conversation")
            raise UserError(
                f"--holdout {self.workspace.settings.holdout} leaves none of the {conversations} to train on."
            )
        # A drafter that has seen them would measure better than it is, and be delivered in place of the trained one.
        init = self.models.init
        unseen = init.held_out_of(self.corpus.fingerprint) if init else None
        if init and unseen is not None and unseen < held_out:
            raise UserError(f"{init.name} was trained on rows that this run would hold out. Set --holdout {unseen}.")

    def _workload(self) -> Workload:
        workload = self.corpus.workload(self.models.target, self.models.drafter, self.workspace.settings)
        if workload.has_soft_labels and self.inputs.has_penalties:
            workload = replace(workload, wants_soft_labels=False)
            say("labels", "the written tokens", "the answers were sampled with a penalty, which soft labels would lack")
        if self.models.target.experts and not self.has_begun:
            self.run.pin("train", soft_labels=workload.has_soft_labels)
        elif self.models.target.experts and not self.run.record.train.identity.get("soft_labels"):
            workload = replace(workload, wants_soft_labels=False)  # release 0.1.0 had none for a mixture of experts
        evaluates = len(self.corpus.held_out) > 0
        replays_sampling = evaluates and samples_drafts(self.models.drafter, self.sampling)
        return replace(workload, samples_drafts=replays_sampling, served_in_fp8=self.models.served_in_fp8)

    def _resolved_settings(self) -> Settings:
        """Returns the settings with every default filled in, as the run remembers them."""
        settings = self.workspace.settings
        if self.has_begun:
            init = self.run.with_saved_settings("train", Settings()).init
        else:
            init = absolute_location(settings.init) if settings.init else None
        blocks_per_step = settings.rows_per_step(len(self.corpus.training)) * self.workload.mean_anchors
        return settings.replace(
            **self.models.drafter.as_settings,
            data=self.inputs.source.url if settings.data else None,
            init=init,
            holdout=self.corpus.held_out_conversations,
            learning_rate=peak_lr(settings),
            eval_steps=settings.eval_steps or default_eval_steps(self.corpus, blocks_per_step),
        )

    def _announce(self) -> None:
        drafter = self.models.drafter
        say("target", self.models.files.name, f"tapped at layers {', '.join(map(str, drafter.target_layer_ids))}")
        size = f"{drafter.parameters:,} parameters"
        say("drafter", size, f"{drafter.layers} layers, blocks of {drafter.block_size}; {self.settings.recipe} recipe")
        if self.cluster.nodes > 1:
            node = f"node {self.cluster.rank} of {self.cluster.nodes}"
            say("nodes", node, f"meeting at {self.cluster.host}:{self.cluster.port}; node 0 writes the run")

    def _events(self, progress: TrainingProgress) -> Generator[Event]:
        """Yields the workers' events. To wind down, it starts them anew from the checkpoint that they just wrote."""
        shortened = None
        with closing(self._attempt_events(progress)) as events:
            for event in events:
                if shortened:  # an event later, so that an interrupt that waited for that checkpoint is raised first
                    break
                yield event
                shortened = self._writer.wind_down_from(event)
        if shortened:
            self._writer.record_wind_down(shortened)
            yield from self._attempt_events(shortened)

    def _attempt_events(self, progress: TrainingProgress) -> Generator[Event]:
        if wind_down := progress.wind_down:
            steps = f"from step {wind_down.start:,} to {progress.steps:,}, of {wind_down.planned_steps:,} planned"
            say("finish", f"winding down {steps}", EARLY_ENDS[wind_down.reason])
        return self.attempts.events(lambda plan: self._job(plan, progress), self._resumed)

    def _with_true_kept(self, stored: TrainingProgress) -> TrainingProgress:
        """Makes `kept` a figure that new weights can be compared with: of drafter/, and measured as they will be."""
        progress = self._retry(lambda: reconcile_with_store(stored, self.run.store, self.workspace.scratch))
        kept = progress.kept
        if kept and (kept.sampling != self.sampling or kept.rows != len(self.corpus.held_out)):
            say("eval", "the delivered drafter again", "its figure was measured in another way than new ones are")
            return self._with_kept_remeasured(progress)
        return progress

    def _with_kept_remeasured(self, progress: TrainingProgress) -> TrainingProgress:
        """Evaluates the weights in drafter/ as they will be served, on training's GPUs."""
        assert progress.kept is not None
        scratch = self.workspace.scratch / "kept"
        folder = self._retry(lambda: fetch_export(self.run.store, paths.DRAFTER_WEIGHTS, scratch))
        evaluation = evaluate_export(
            self.workspace, self.models, self.corpus, self.sampling, folder, training_plan=self.attempts.plan
        )
        shutil.rmtree(folder)
        kept = evaluation.model_copy(update={"step": progress.kept.step})
        return progress.with_evaluation(kept).replace(kept=kept)

    def _new_run_steps(self) -> int:
        """Returns the steps in --epochs, or times some to find how many fit in --train-hours."""
        hours = self.settings.train_hours
        if not hours:
            return self.settings.epochs * self.steps_per_epoch
        timing = time_steps(self.attempts, self._job_without_saving, TRAIN_HOURS_TIMED_STEPS)
        tokens = tokens_per_second(timing.steps) * hours * 3600 * SHARE_SPENT_ON_STEPS
        steps = max(1, round(tokens / self.corpus.training_tokens * self.steps_per_epoch))
        epochs = steps / self.steps_per_epoch
        say("hours", f"{counted(steps, 'step')} in {hours:g} h", f"{epochs:.2f} epochs; the run keeps this")
        return steps

    def _job_without_saving(self, plan: TrainPlan, steps: int) -> WorkerJob:
        return WorkerJob(
            folder=self.workspace.scratch,
            model=self.workspace.model_folder(),
            corpus=self.corpus.folder,
            identity=f"revision {self.models.files.revision[:12]} on {self.corpus.fingerprint}",
            drafter=self.models.drafter,
            settings=self.settings.subset(RecipeSettings),
            soft_labels=self.workload.has_soft_labels,
            sampling=self.sampling,
            seed=self.settings.seed,
            plan=plan,
            cluster=self.cluster,
            total_steps=steps,
        )

    def _job(self, plan: TrainPlan, progress: TrainingProgress) -> WorkerJob:
        kept = (self._writer.progress or progress).kept  # an earlier attempt may have exported
        changes = {
            "warm_up_from": progress.warm_up_from,
            "wind_down_from": progress.wind_down.start if progress.wind_down else None,
            "planned_steps": progress.wind_down.planned_steps if progress.wind_down else None,
            "first_export_step": progress.first_export_step,
            "late_eval_step": progress.late_eval_step,
            "growth_steps": progress.growth_steps,
            "eval_steps": self.settings.eval_steps,
            "acceptance_to_beat": kept.acceptance_length if kept else 0,
            "saves": True,
        }
        return self._job_without_saving(plan, progress.steps).model_copy(update=changes)

    def _resumed(self, job: WorkerJob) -> WorkerJob:
        """Clears what an earlier attempt left, and points the job at the newest checkpoint or at --init.

        Only node 0 fetches weights. Its rank 0 passes the state on to all other processes.
        """
        self._writer.drain()
        for incomplete in job.folder.glob("checkpoint-*"):
            shutil.rmtree(incomplete)
        for incomplete in job.folder.glob("export-*"):
            incomplete.unlink()
        if not self.cluster.is_writer:
            return job
        self._writer.restart_clocks()
        if checkpoint := self._retry(lambda: fetch_checkpoint(self.run.store, self._resume_folder)):
            say("run", self.run.url, f"resuming at step {checkpoint.step:,} of {job.total_steps:,}")
            return job.model_copy(update={"first_step": checkpoint.step, "start_from": self._resume_folder})
        if job.warm_up_from:
            raise UserError(f"{self.run.url} has no checkpoint to go on from. Train a new run with --init set to it.")
        if init := self._warm_start.fetch():
            return job.model_copy(update={"start_from": init.folder, "start_shape": init.shape})
        return job

    def _check_rate(self, steps: list[Stepped], total_steps: int) -> None:
        rate = tokens_per_second(steps)
        epochs_left = (total_steps - steps[-1].step) / self.steps_per_epoch
        record_rate(rate, self.attempts.plan)
        check_rate(rate, self.corpus.training_tokens * epochs_left, self.settings)

    def _begin_run(self, progress: TrainingProgress, withdraws_request: bool) -> None:
        """Makes this start's first writes to the run."""
        if withdraws_request:
            self.run.store.delete(paths.FINISH)
        if self.has_begun:  # first, since a finished run with its new epochs would pass for finished again
            self.run.write(paths.TRAINING_PARTS, self.inputs.parts)  # the rest of a growth follows from these
            self.run.write(paths.TRAINING_PROGRESS, progress)
            self.run.store.delete(paths.TRAINED)
        self.run.save()
        if not self.has_begun:
            self.run.write(paths.TRAINING_PROGRESS, progress)
            self.run.write(paths.TRAINING_PARTS, self.inputs.parts)
        if self.inputs.reject_counter.kept:
            write_rejects(self.run.store, self.inputs.reject_counter.kept, "data")

    def _write_run(self, lease: Lease, progress: TrainingProgress, events: Iterator[Event], bar: Progress) -> Trained:
        files = self.models.files
        drafter = self.models.drafter
        config = drafter_config(drafter, self.models.target)
        config |= provenance(files, self.corpus.fingerprint, self.corpus.held_out_conversations)
        recipe = self.settings.subset(RecipeSettings)
        make_card = partial(model_card, files, drafter, recipe, len(self.corpus.training), self.serve_command())
        meter = self._retry(lambda: CostMeter(lease, progress, self.settings.price, self.cluster.nodes))
        with (
            Heartbeat(lease, "training", "done", bar, lambda: self.attempts.plan, self.settings.price) as heartbeat,
            self._writer.open(lease, progress, config, make_card),
        ):
            for event in map(meter.priced, events):
                self._writer.handle(event)
                match event:
                    case Ready():
                        shutil.rmtree(self._resume_folder, ignore_errors=True)
                    case Saved():
                        self._warm_start.discard()
                    case Stepped() | Evaluated():
                        heartbeat.metrics.add(event.model_dump_json())
                    case Finished():
                        skipped_steps = event.skipped_steps
            self._writer.drain()
            final = self._writer.progress or progress
            if final.kept and not final.kept.as_served:
                final = self._with_kept_remeasured(final)
                self._writer.record(final)
                assert final.kept is not None
                heartbeat.metrics.add(final.kept.model_dump_json())
            return self._writer.mark_finished(skipped_steps)

    def _retry(self, action: Callable[[], Result]) -> Result:
        return retry_through_outage(action, self.workspace.settings.outage_minutes * 60)
