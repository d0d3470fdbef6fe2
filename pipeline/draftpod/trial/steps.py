"""Runs a job's real stages on its first few prompts, in a small run of its own below the job's."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from draftpod.console import counted, say
from draftpod.errors import DraftpodError, UnfitHostError, UserError, first_line
from draftpod.export.fetch import export_to_folder
from draftpod.fleet.pricing.answer_length import answers_key
from draftpod.fleet.pricing.job_size import JobSize
from draftpod.generate.engines.base import Engine
from draftpod.generate.stage import generate
from draftpod.machine.cluster import Cluster
from draftpod.machine.hardware import Machine
from draftpod.machine.health import check_gpus
from draftpod.machine.probe import probe
from draftpod.machine.scratch import scratch_folder
from draftpod.measurements import check_rate, record_rate
from draftpod.model.target.trainable import unserved_architecture
from draftpod.plan.generate import GeneratePlan
from draftpod.plan.train import plan_training
from draftpod.plan.train_plan import TrainPlan
from draftpod.plan.workload import TYPICAL_ROW, typical_answer
from draftpod.retry import store_retries
from draftpod.run import paths
from draftpod.run.completion import Generated, Trained
from draftpod.run.record import Run, Stage
from draftpod.run.trial import StepName, TrialReport
from draftpod.serve.job_end import serve_briefly
from draftpod.serve.variants import can_serve
from draftpod.settings import Settings
from draftpod.train.stage import check_training, train
from draftpod.train.supervisor.session import TrainSession
from draftpod.trial.rates import GenerationRate, measure_generation, training_rate
from draftpod.trial.recorder import StepRecorder
from draftpod.workspace import open_workspace

COMMON_STEPS: tuple[StepName, ...] = ("bucket", "inputs", "health", "nccl", "weights", "generate")
TRAINING_STEPS: tuple[StepName, ...] = ("train", "fp8", "export", "serve")
BATCHES = 2
HELD_OUT = 2
TRAINED_STEPS = 12
TOKENIZED_TRAIN_HOURS = 1 / 60  # --data has no limit on its rows, so time bounds the steps
MAX_ANSWER_TOKENS = 8192  # the trial waits for its longest answer


class Trial:
    """One trial of the job that `settings` describe. It leaves the job's own run as it is, but for the report."""

    def __init__(self, run: Run, name: str, settings: Settings, machine: Machine) -> None:
        self._run = run
        self._url = f"{run.url}/{paths.trial_run(name)}"
        self._given = settings
        self._machine = machine
        self._trains = settings.role == "train"
        self._steps = StepRecorder(run, name, COMMON_STEPS + TRAINING_STEPS if self._trains else COMMON_STEPS)
        self._began_at = time.monotonic()

    def run(self) -> TrialReport:
        """Return the report of a trial that has passed. A failure is raised as it came, with the step's name."""
        steps = self._steps
        try:
            self._run_steps()
        except Exception as error:
            steps.end("failed", str(error) if isinstance(error, DraftpodError) else first_line(error))
            if isinstance(error, DraftpodError):
                error.args = (f"The trial failed at `{steps.current.name}`. {error}",)
            raise
        finally:
            for line in steps.report.lines():
                say(line, "")
            with suppress(DraftpodError), store_retries(0):  # a failing store must not hide what went wrong
                steps.save()
                self._delete_weights()
        steps.save()
        if failure := steps.report.first_failure:
            raise UserError(f"The trial failed at `{failure.name}`. {failure.note}")
        return steps.report

    def _run_steps(self) -> None:
        self._check_bucket()
        job = self._size_job()
        settings = self._small_settings(job)
        self._check_gpus(settings)
        self._fetch_weights(job, settings)
        small_run = Run(self._url)
        if job.answer_tokens:
            generated = self._generate(small_run, job, settings)
            steps_per_epoch = math.ceil(max(1, generated.rows - HELD_OUT) / settings.rows_per_step(generated.rows))
            settings = settings.replace(epochs=math.ceil(TRAINED_STEPS / steps_per_epoch))
        else:
            self._steps.skip("generate", "the job has its rows")
        if self._trains:
            self._steps.begin("train")
            train(Run(self._url), settings, probe(), after_export=self._after_training)
        self._price(job)

    def _check_bucket(self) -> None:
        self._steps.begin("bucket")
        self._run.check_writable()
        self._steps.end("passed", f"{self._run.url} can be read and written")

    def _size_job(self) -> JobSize:
        self._steps.begin("inputs")
        if Cluster.detect(self._given, os.environ).nodes > 1:  # each would wait for the others in a run of its own
            raise UserError("A trial runs on one node. Try a single pod of the cluster's kind, without --nodes.")
        job = JobSize.from_settings(self._given, self._run)
        self._steps.end("passed", job.basis)
        return job

    def _small_settings(self, job: JobSize) -> Settings:
        """Shrink the job, and keep all that decides its speed: the model, the lengths, the batch and the drafter."""
        settings = job.settings
        values = settings.model_dump(exclude_unset=True, exclude={"epochs", "train_hours", "eval_steps", "min_rate"})
        values |= {"run": self._url, "model": job.model.name, "holdout": HELD_OUT, "serve_minutes": None}
        values["batch_size"] = settings.rows_per_step(job.epoch_tokens / (job.data.mean_row or TYPICAL_ROW))
        if job.model.on_hub:
            values["revision"] = job.model.revision
        if job.answer_tokens:
            prompts = BATCHES * values["batch_size"] + HELD_OUT
            values["limit"] = min(prompts, settings.limit or prompts)
            values["max_new_tokens"] = min(settings.max_new_tokens, MAX_ANSWER_TOKENS)
        else:
            values |= {"prompts": None, "data": settings.data or self._run.url, "train_hours": TOKENIZED_TRAIN_HOURS}
        return Settings.model_validate(values)

    def _check_gpus(self, settings: Settings) -> None:
        """Hold every GPU to the test. A job would go on without a broken one, but it would be paid for."""
        steps = self._steps
        if settings.device or not self._machine.gpus:
            steps.skip("health", "no GPU is used")
            steps.skip("nccl", "no GPU is used")
            return
        with scratch_folder(settings.scratch) as logs:
            steps.begin("health")
            machine = check_gpus(self._machine, logs, uses_collectives=False)
            if faults := [f"GPU {index}: {gpu.fault}." for index, gpu in enumerate(machine.gpus) if gpu.fault]:
                raise UnfitHostError(" ".join([*faults, "Use another host."]))
            steps.end("passed", machine.summary())
            if len(machine.gpus) == 1 or any(gpu.mig for gpu in machine.gpus):
                steps.skip("nccl", "there is no other GPU to exchange with")
                return
            steps.begin("nccl")
            machine = check_gpus(machine, logs, uses_collectives=True)
            steps.end("passed", "peer to peer" if machine.peer_to_peer else "only through the host's memory")

    def _fetch_weights(self, job: JobSize, settings: Settings) -> None:
        self._steps.begin("weights")
        with open_workspace(self._machine, settings, job.model, scratch_bytes=0) as workspace:
            workspace.check_host(uses_gpus=False, uses_collectives=False)
            workspace.model_folder()
        self._steps.end("passed", f"{job.model.name}, {job.weight_bytes / 1e9:,.1f} GB")

    def _generate(self, small_run: Run, job: JobSize, settings: Settings) -> Generated:
        self._steps.begin("generate")
        measured: list[GenerationRate] = []

        async def measure(engines: Sequence[Engine], plan: GeneratePlan) -> None:
            say("trial", "measuring generation", "with every stream in use")
            measured.append(await measure_generation(small_run, engines, plan, settings.measure_seconds))

        if self._trains:
            check_training(small_run, settings, self._machine)
        generated = generate(small_run, settings, self._machine, measure_rate=measure)
        note = f"{generated.generated:,} of {counted(generated.prompts, 'prompt')} answered"
        report = self._steps.report
        for rate in measured:  # recorded answers have none
            report.answers_were_cut = settings.max_new_tokens < job.settings.max_new_tokens and generated.cut_rows > 0
            if not report.answers_were_cut or rate.mean_answer > typical_answer(job.settings):
                report.answer_tokens = rate.mean_answer
                report.answers_key = answers_key(job.model, job.settings)
            note += f"; {self._note_rate('generate', rate.tokens_per_second, rate.plan)} on {rate.plan.engine}"
        self._steps.end("passed", note)
        return generated

    def _after_training(self, session: TrainSession, trained: Trained) -> None:
        plan = session.attempts.plan
        if trained.skipped_steps == trained.steps:
            raise DraftpodError(f"None of its {counted(trained.steps, 'step')} had a finite gradient.")
        rate = self._note_rate("train", training_rate(session.run, plan.warm_up_steps), plan)
        self._steps.end("passed", f"{counted(trained.steps, 'step')}; {rate} in {plan.precision}, {plan.layout}")
        self._check_fp8(session)
        self._export_and_serve(session)

    def _check_fp8(self, session: TrainSession) -> None:
        """Report the proof that training has made. After a refusal the trial goes on, as the job would."""
        self._steps.begin("fp8")
        plan = session.attempts.plan
        why = next(reason.why for reason in plan.reasons if reason.topic == "precision")
        workspace = session.workspace
        if plan.precision == "fp8":
            self._steps.end("passed", "it agrees with bf16 on this model and card")
        elif plan_training(workspace.machine, session.workload, workspace.settings).precision == "fp8":
            remedy = f"The job would train in {plan.precision}, as priced here. To accept that, set --precision to it."
            self._steps.end("failed", f"{remedy} It is {why}.")
        else:
            self._steps.end("skipped", f"training is in {plan.precision}: {why}")

    def _export_and_serve(self, session: TrainSession) -> None:
        steps = self._steps
        workspace = session.workspace
        folder = workspace.scratch / "exported"
        steps.begin("export")
        export_to_folder(session.run, folder)
        steps.end("passed", "the drafter came back from the store whole")
        if not can_serve(workspace.machine, workspace.settings):
            steps.skip("serve", "it needs a GPU and SGLang")
            return
        if architecture := unserved_architecture(session.models.files):
            steps.skip("serve", f"SGLang cannot serve a drafter for a {architecture}")
            return
        steps.begin("serve")
        steps.end("passed", f"SGLang answered {counted(serve_briefly(session, folder), 'request')} with the drafter")

    def _note_rate(self, stage: Stage, tokens_per_second: float, plan: GeneratePlan | TrainPlan) -> str:
        self._steps.report.rates[stage] = tokens_per_second
        record_rate(tokens_per_second, plan)
        if self._given.min_rate:
            check_rate(tokens_per_second, 0, self._given)
        return f"{tokens_per_second:,.0f} tok/s"

    def _price(self, job: JobSize) -> None:
        """Price the whole job. Its downloads, loads and compiling are taken to last as long as this trial has."""
        report = self._steps.report
        if report.answer_tokens:
            job = job.with_mean_answer(report.answer_tokens)
        work_seconds = sum(job.seconds(stage, rate) for stage, rate in report.rates.items())
        report.job_hours = (work_seconds + time.monotonic() - self._began_at) / 3600
        if self._given.price:
            report.job_dollars = report.job_hours * self._given.price

    def _delete_weights(self) -> None:
        """Remove what would cost storage. The log and the answers stay, to be looked at."""
        store = Run(self._url).store
        for key in [paths.TRAINED, *store.keys(paths.CHECKPOINTS), *store.keys(paths.DRAFTER)]:
            store.delete(key)
