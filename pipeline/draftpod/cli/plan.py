"""The commands that describe, plan for and measure a machine."""

from collections.abc import Iterable

from draftpod.cli.common import (
    Command,
    MaxLengthSettings,
    Result,
    for_generation,
    probe_this_machine,
    require_torch,
    settings_group,
)
from draftpod.console import aligned, counted, gibibytes
from draftpod.errors import UserError
from draftpod.feasibility import check_feasibility, with_fitted_window
from draftpod.fleet.pricing.job_size import JobSize
from draftpod.machine.catalog import hypothetical_machine
from draftpod.machine.hardware import Machine
from draftpod.machine.probe import probe
from draftpod.plan.generate import GeneratePlan, plan_generation
from draftpod.plan.overrides import with_machine_overrides
from draftpod.plan.reason import Reason, Reasons
from draftpod.plan.train import plan_training
from draftpod.plan.train_plan import TrainPlan
from draftpod.plan.window import MIN_WINDOW
from draftpod.plan.workload import TYPICAL_TOKENS, Workload
from draftpod.settings import (
    BenchSettings,
    EngineSettings,
    GenerationSettings,
    HostSettings,
    HypotheticalMachine,
    NodeSettings,
    RecipeSettings,
    SeedSettings,
    Settings,
    TargetSettings,
    TrainPlacement,
)


def describe_machine(_: Settings) -> Result:
    machine = probe()
    return Result(machine, machine.description())


def plan_generate(settings: Settings) -> Result:
    machine = _planned_machine(settings)
    settings = with_machine_overrides(machine, for_generation(settings)).replace(role="generate", data=None)
    job = JobSize.from_settings(settings, run=None)
    reasons = _job_reasons(job)
    tokens = job.tokens("generate") if _is_sized(settings) else TYPICAL_TOKENS
    plan = plan_generation(machine, job.target, settings, tokens, job.speculation, job.request_lengths)
    return _plan_result(machine, plan, reasons)


def plan_train(settings: Settings) -> Result:
    machine = _planned_machine(settings)
    nodes = settings.nodes or 1
    given = with_machine_overrides(machine, settings).replace(role="train", speculate="off")
    reasons = Reasons()
    fitted = with_fitted_window(given, check_feasibility(given, run=None, trains=True), machine, nodes, reasons)
    # Prompts are measured against the window, as `run` would. Rows from elsewhere are taken to be of usual length.
    job = JobSize.from_settings(fitted if given.prompts else given, run=None)
    work = job.workload
    if not (given.prompts or given.data):
        longest_row = given.max_length if "max_length" in given.model_fields_set else MIN_WINDOW
        tokens = work.tokens if _is_sized(given) else TYPICAL_TOKENS
        work = Workload.typical(work.target, work.drafter, given, tokens, longest_row)
    plan = plan_training(machine, work, job.settings, nodes=nodes)
    return _plan_result(machine, plan, [*_job_reasons(job), *reasons])


def bench_generate(settings: Settings) -> Result:
    if not settings.server_url:
        require_torch()
    settings, machine = probe_this_machine(for_generation(settings))
    from draftpod.generate.bench import bench_generation

    speed = bench_generation(settings, machine)
    return Result(speed, f"{speed.tokens_per_second:,.0f} tok/s over {counted(speed.answers, 'answer')}.")


def bench_train(settings: Settings) -> Result:
    require_torch()
    settings, machine = probe_this_machine(settings)
    from draftpod.train.supervisor.bench import bench_training

    speed = bench_training(settings, machine)
    memory = f", with at most {gibibytes(speed.peak_bytes)} in use on a GPU" if speed.peak_bytes else ""
    lines = [f"{speed.tokens_per_second:,.0f} tok/s over {counted(settings.steps, 'step')}{memory}."]
    if profile := speed.profile:
        step = sum(profile.seconds.values())
        lines += [f"  {kind:<22}{spent:6.2f} s {spent / step:5.0%}" for kind, spent in profile.seconds.items() if spent]
        utilization = speed.matmul_flops / len(speed.plan.arrangement.gpus) / profile.matmul_flops
        lines.append(
            f"That is {utilization:.0%} of the {profile.matmul_flops / 1e12:,.0f} TFLOP/s that bare matmuls reach here."
        )
    return Result(speed, "\n".join(lines))


def _planned_machine(settings: Settings) -> Machine:
    """Return the machine that --gpus describes, or else this one."""
    if settings.gpus:
        return hypothetical_machine(settings.gpus, settings.ram, settings.nvlink)
    if settings.ram or settings.nvlink is not None:
        raise UserError("--ram and --nvlink describe a machine that is not here. Name its cards with --gpus.")
    return probe()


def _is_sized(settings: Settings) -> bool:
    """Return whether the settings say anything about the size of the job."""
    return bool(settings.tokens or settings.prompts or settings.data or settings.limit)


def _job_reasons(job: JobSize) -> Reasons:
    reasons = Reasons()
    if _is_sized(job.settings):
        reasons.add("job", job, job.basis)
    return reasons


def _plan_result(machine: Machine, plan: GeneratePlan | TrainPlan, job_reasons: Iterable[Reason]) -> Result:
    plan = plan.model_copy(update={"reasons": (*job_reasons, *plan.reasons)})
    lines = [aligned(reason.topic, reason.choice, reason.why) for reason in plan.reasons]
    return Result(plan, "\n".join([aligned("machine", machine.summary()), *lines]))


ServerPrecision = settings_group("The servers' precision", "generate_precision")
COMMANDS = {
    "probe": Command("Describe this machine.", describe_machine, (), arguments=()),
    "plan generate": Command(
        "Show the servers that generation would start.",
        plan_generate,
        (TargetSettings, HypotheticalMachine, GenerationSettings, MaxLengthSettings, EngineSettings, HostSettings),
        arguments=(),
    ),
    "plan train": Command(
        "Show how training would use the GPUs.",
        plan_train,
        (
            TargetSettings,
            HypotheticalMachine,
            GenerationSettings,
            RecipeSettings,
            TrainPlacement,
            HostSettings,
            NodeSettings,
        ),
        arguments=(),
    ),
    "bench generate": Command(
        "Time generation on this machine.",
        bench_generate,
        (TargetSettings, BenchSettings, ServerPrecision, EngineSettings, HostSettings),
        arguments=(),
    ),
    "bench train": Command(
        "Time the training step on this machine.",
        bench_train,
        (TargetSettings, BenchSettings, RecipeSettings, SeedSettings, TrainPlacement, HostSettings),
        arguments=(),
    ),
}
PARENT_COMMANDS = {
    "plan": "Show the choices for this machine or another, with their reasons.",
    "bench": "Measure this machine on the real workload.",
}
