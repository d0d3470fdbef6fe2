"""`draftpod bench serve`, and the lines on serving that a finished job ends with."""

import shlex
from dataclasses import replace

from draftpod.cli.common import Command, Result, for_generation, probe_this_machine, settings_group
from draftpod.cli.inherit import inherit_settings, uses_own_prompts
from draftpod.console import table
from draftpod.errors import DraftpodError, UserError
from draftpod.machine.hardware import Machine
from draftpod.plan.server.serving import ServeCommand, serving_spec
from draftpod.run import paths
from draftpod.run.completion import missing_drafter_files
from draftpod.run.record import Run
from draftpod.run.serving import ServingReport
from draftpod.settings import GenerationSettings, HostSettings, Settings, TargetSettings


def bench_serve(settings: Settings) -> Result:
    from draftpod.serve import bench
    from draftpod.serve.variants import can_serve

    if not (settings.run or settings.prompts or settings.random_weights):
        raise UserError("Name a run, or give --model and --prompts.")
    run = Run(settings.run) if settings.run else None
    if run and not run.exists:
        raise UserError(f"There is no run at {run.url}.")
    settings, machine = probe_this_machine(for_generation(settings))
    if not can_serve(machine, settings):
        raise UserError("`bench serve` needs a GPU and SGLang, which speculates on nothing else. Use the train image.")
    is_held_out = run is not None and uses_own_prompts(run, settings)
    if run:
        has_drafter = settings.drafter or not missing_drafter_files(run)
        settings = inherit_settings(run, settings)
        settings = settings if has_drafter else settings.replace(drafter=None)

    if run and is_held_out:
        measurement = bench.bench_on_run(run, settings, machine)
    elif settings.random_weights:
        measurement = bench.bench_on_random_weights(settings, machine)
    else:
        measurement = bench.bench_on_prompts(settings, machine)

    report = measurement.report
    lines = report_lines(report)
    if measurement.command and report.results and report.is_worth_serving:
        lines += ["Serve it with:", *command_lines(measurement.command, _served_drafter(settings))]
    result = Result(report, "\n".join(lines))
    if report.verdict == "does not serve" or not report.results:
        return replace(result, refusal=DraftpodError(report.finding or "No server could be measured."))
    return result


def job_end_lines(run: Run, machine: Machine, report: ServingReport | None, ran: ServeCommand | None) -> list[str]:
    """Say where a finished run's drafter is, what it gains, and how to serve it if that is worth doing."""
    location = f"{run.url}/{paths.DRAFTER}"
    lines = report_lines(report) if report else []
    if report and not report.is_worth_serving:
        return [*lines, f"The drafter is in {location}, but do not serve it as it is."]
    if report is None or report.verdict == "not compared":
        lines.append(f"To measure its served speed on a GPU: {shlex.join(['draftpod', 'bench', 'serve', run.url])}")
    if command := ran or planned_command(run, machine, report.block_size if report else None):
        heading = f"The drafter is in {location}. Serve it with this command, which is sized for {command.gpus}:"
        return [*lines, heading, *command_lines(command, run)]
    return [*lines, f"The drafter is in {location}. Its README.md has the commands that serve it."]


def planned_command(run: Run, machine: Machine, block_size: int | None) -> ServeCommand | None:
    """Work the command out anew. One that was stored would be a rented host's word for what to run here."""
    from draftpod.model.files import model_of_run
    from draftpod.model.pretrained_drafter import PretrainedDrafter
    from draftpod.model.speculation import Speculation
    from draftpod.model.target.shape import TargetShape

    try:
        model = model_of_run(run, Settings())
        target = TargetShape.from_model(model)
        drafter = PretrainedDrafter.find(run.url, model, target)
        generation = inherit_settings(run, Settings())
    except DraftpodError:  # a finished run needs neither its model nor its data
        return None
    spec = serving_spec(target, generation, Speculation.with_drafter(drafter.shape, block_size))
    return ServeCommand.sized_for(machine, model, spec)


def report_lines(report: ServingReport) -> list[str]:
    lines = [f"Served by SGLang on {report.gpus}:", *(f"  {line}" for line in table(report.table()))]
    lines += [f"  {name}: {failure}" for name, failure in report.failures.items()]
    return [*lines, report.finding] if report.finding else lines


def command_lines(command: ServeCommand, drafter: Run | str) -> list[str]:
    """Return the commands that fetch and serve a run's drafter, or the one at this location."""
    location = f"{drafter.url}/{paths.DRAFTER}" if isinstance(drafter, Run) else drafter
    if not location.startswith("s3://"):
        return [f"  {command.sglang(location)}"]
    fetch = ["draftpod", "export", drafter.url] if isinstance(drafter, Run) else ["aws", "s3", "sync", drafter]
    return [f"  {shlex.join([*fetch, 'drafter'])}", f"  {command.sglang('./drafter')}"]


def _served_drafter(settings: Settings) -> Run | str:
    """Return the run, the folder or the Hub name that --drafter names."""
    if not settings.drafter:
        return "./drafter"
    run = Run(settings.drafter)
    return run if run.exists else settings.drafter


ServeFlags = settings_group(
    "The measurement",
    "measure_seconds",
    "block_sizes",
    "server_gpus",
    "sglang_args",
    streams="Measure only this many requests in flight. Default: 1, 8 and 32.",
    speculate="off leaves out the model's MTP head.",
    random_weights="Fetch no weights, and simulate the acceptance of the drafter that training would make.",
)
COMMANDS = {
    "bench serve": Command(
        "Measure served speed with no drafter, the MTP head and the drafter, on RUN's held-out prompts or --prompts.",
        bench_serve,
        (settings_group("What to measure", "drafter"), ServeFlags, TargetSettings, GenerationSettings, HostSettings),
        rides_out_outages=True,
    )
}
