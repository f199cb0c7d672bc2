"""A forecast in words, for `plan` and for the opening lines of `train`."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from shoestring.settings.units import counted, format_count, format_duration, format_size
from shoestring.tasks import TASKS

if TYPE_CHECKING:
    from shoestring.training.estimate.forecast import Forecast
    from shoestring.training.estimate.phases import Phase


def shown_phases(forecast: "Forecast") -> list["Phase"]:
    return [phase for phase in forecast.phases if phase.steps and len(forecast.phases) > 1]


def describe_phase(forecast: "Forecast", phase: "Phase") -> str:
    parameters = format_count(phase.setup.job.model.parameters)
    on_disk = ", and disk" if phase.plan.on_disk else ""
    speed = forecast.step_tokens / forecast.step_s / phase.cost
    return (
        f"steps {phase.steps[0]:,} to {phase.steps[-1]:,}: {phase.setup.model_shape}; {parameters} parameters, "
        f"{format_size(phase.plan.peak_bytes)}{on_disk}, {speed:,.0f} tokens/s"
    )


def _model(forecast: "Forecast") -> str:
    config = forecast.config
    parts = [config.model]
    if config.ternary:
        parts.append("fully ternary" if config.fully_ternary else "ternary")
    if config.hadamard:
        parts.append(f"Hadamard at {config.hadamard} bits")
    if config.objective != next(iter(TASKS)):
        parts.append(config.objective)
    parts.append(f"{format_count(forecast.parameters)} parameters")
    if factors := forecast.phases[0].setup.model_shape.factors:
        sparse = f", and {factors.sparse:.0%} sparse" if factors.sparse else ""
        parts[-1] += f" (factors of rank {factors.rank}{sparse})"
    elif config.lora:
        where = f" in the last {counted(config.lora_layers, 'block')}" if config.lora_layers else ""
        parts.append(f"{format_count(forecast.trained)} of them trained (LoRA rank {config.lora}{where})")
    hardware = f"{forecast.kernel} kernels" if forecast.device == "cpu" else forecast.device
    if not forecast.phases[0].setup.model_config.is_packed:
        hardware += f", precision {forecast.precision}"
    processes = f"; {forecast.processes} processes" if forecast.processes > 1 else ""
    return f"{', '.join(parts)}; {hardware}{processes}"


def _recipe(forecast: "Forecast") -> str:
    config = forecast.config
    steps = forecast.schedule.steps
    length = f"{forecast.step_tokens / (config.sequences + config.replayed):.0f}"
    if (
        config.replay
        or forecast.step_tokens < config.sequences * config.seq * forecast.phases[0].setup.task.sequences_per_record
    ):
        length = f"about {length}"
    rank = f" at rank {config.optimizer_config.rank}" if config.optimizer_config.rank else ""
    parts = [f"{config.optimizer}{rank}", f"lr {forecast.schedule.lr:g}"]
    bits = {
        "state": config.optimizer_config.state_bits,
        "weights": config.weight_bits,
        "activations": config.activation_bits,
    }
    parts += [f"{count}-bit {name}" for name, count in (bits | {"base": config.base_bits or 32}).items() if count != 32]
    if config.compression and forecast.processes > 1:
        sent = f"changes sent every {config.sync_every} steps" if config.sync_every else "gradients sent"
        parts.append(f"{sent} as {config.compression}")
    if config.teacher:
        parts.append("with a teacher")
    tokens = format_count(steps * forecast.step_tokens)
    roughly = ""
    if config.keeps_time:
        roughly = "about "
    elif forecast.schedule.enough_loss:
        roughly = "at most "
    return f"{roughly}{counted(steps, 'step')} of {config.sequences} x {length} ({tokens} tokens); {', '.join(parts)}"


def _memory(forecast: "Forecast") -> str:
    plan = forecast.largest_plan
    parts = [f"micro-batch {plan.micro_batch}"]
    if plan.on_device:
        parts.append(f"{format_size(sum(plan.on_device.values()))} on the GPU")
    if plan.scratch_bytes:
        parts.append(f"{format_size(plan.scratch_bytes)} on disk")
    elif plan.on_disk:
        parts.append("the base streamed from disk")
    elif not plan.on_device:
        parts.append("all in RAM")
    forward_only = forecast.phases[0].setup.job.first_trained
    if plan.recomputed > forward_only:
        parts.append(f"{plan.recomputed - forward_only} of {len(plan.held) - forward_only} stages recomputed")
    return f"{format_size(forecast.peak_bytes)} of {format_size(forecast.budget_bytes)}; {', '.join(parts)}"


def summary(forecast: "Forecast") -> dict[str, str]:
    end = datetime.now() + timedelta(seconds=min(forecast.whole_seconds, 1e11))
    until = f", until {end:%Y-%m-%d %H:%M}" if forecast.whole_seconds > 600 else ""
    writes = format_size(forecast.disk_writes_per_day_bytes)
    rows = {
        "Model": _model(forecast),
        "Recipe": _recipe(forecast),
        "Memory": _memory(forecast),
        "Disk": f"up to {format_size(forecast.disk_bytes)}; {writes} written a day",
        "Time": f"about {format_duration(forecast.whole_seconds)} at {forecast.tokens_per_s:,.0f} tokens/s{until}",
    }
    config = forecast.config
    if config.augment:
        rows["Facts"] = (
            f"{counted(config.augment, 'wording')} of each; other questions on the subject get {config.decline!r}"
        )
    if config.replay:
        rows["Replay"] = f"{counted(config.replayed, 'general prompt')} in each step, to keep what the model knew"
    if forecast.whole_seconds > 1.2 * forecast.seconds:
        rows["Time"] += f"; the steps take {format_duration(forecast.seconds)} of it"
    if forecast.schedule.enough_loss:
        rows["Time"] += "; less if it learns its examples sooner"
    if forecast.faster:
        times = f"{format_duration(forecast.faster.seconds)} in place of {format_duration(forecast.seconds)}"
        rows["Faster"] = f"with {forecast.faster.flags}, about {times} for the steps; it changes what is learned"
    for number, phase in enumerate(shown_phases(forecast), 1):
        rows[f"Phase {number}"] = describe_phase(forecast, phase)
    return rows


def short_form(forecast: "Forecast") -> str:
    lines = [f"{name:6}  {text}" for name, text in summary(forecast).items()]
    if forecast.first_step == forecast.schedule.steps:
        return "The run has taken all its steps. Give it more --steps to extend it."
    return "\n".join(lines + ([f"Going on from step {forecast.first_step}."] if forecast.first_step else []))
