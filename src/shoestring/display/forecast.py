"""A forecast in words, for `plan` and for the opening lines of `train`."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from shoestring.settings.units import counted, format_count, format_duration, format_size

if TYPE_CHECKING:
    from shoestring.training.estimate.forecast import Forecast
    from shoestring.training.estimate.phases import Phase


def shown_phases(forecast: "Forecast") -> list["Phase"]:
    return [phase for phase in forecast.phases if phase.steps and len(forecast.phases) > 1]


def describe_phase(forecast: "Forecast", phase: "Phase") -> str:
    parameters, on_disk = format_count(phase.setup.job.model.parameters), ", and disk" * bool(phase.plan.on_disk)
    speed = forecast.step_tokens / forecast.step_s / phase.cost
    return (
        f"steps {phase.steps[0]:,} to {phase.steps[-1]:,}: {phase.setup.form}; {parameters} parameters, "
        f"{format_size(phase.plan.peak_bytes)}{on_disk}, {speed:,.0f} tokens/s"
    )


def summary(forecast: "Forecast") -> dict[str, str]:
    recipe, schedule, plan = forecast.recipe, forecast.schedule, forecast.largest_plan
    tokens = format_count(schedule.steps * forecast.step_tokens)
    adapters = (
        f", {format_count(forecast.trained)} of them trained (LoRA rank {recipe.lora.rank})" if recipe.lora else ""
    )
    length = f"{'about ' * (forecast.step_tokens < recipe.batch * recipe.seq)}{forecast.step_tokens / recipe.batch:.0f}"
    if factors := forecast.phases[0].setup.form.factors:
        adapters = f" (factors of rank {factors.rank}{f', and {factors.sparse:.0%} sparse' * bool(factors.sparse)})"
    kind = ", fully ternary" if recipe.fully_ternary else ", ternary" * recipe.ternary
    kind += f", Hadamard at {recipe.hadamard} bits" * bool(recipe.hadamard) + f", {recipe.objective}" * (
        recipe.objective != "causal"
    )
    job = forecast.phases[0].setup.job
    rank = f" at rank {recipe.updating.rank}" if recipe.updating.rank else ""
    bits = {"state": recipe.updating.state_bits, "weights": recipe.weight_bits, "activations": recipe.activation_bits}
    narrow = "".join(f", {count}-bit {name}" for name, count in bits.items() if count != 32)
    place = f"{format_size(plan.scratch_bytes)} on disk" if plan.on_disk else "all in RAM"
    recomputed = plan.recomputed - job.first_trained
    recompute = f", {recomputed} of {len(plan.held) - job.first_trained} stages recomputed" if recomputed > 0 else ""
    end = datetime.now() + timedelta(seconds=min(forecast.seconds, 1e11))
    until = f", until {end:%Y-%m-%d %H:%M}" if forecast.seconds > 600 else ""
    hardware = f"{forecast.kernel} kernels" if forecast.device == "cpu" else forecast.device
    processes = f"; {forecast.processes} processes" if forecast.processes > 1 else ""
    narrow += f", gradients sent as {recipe.compressing.kind}" if recipe.compressing and processes else ""
    narrow += f", {recipe.base_bits}-bit base" * (recipe.base_bits != 32)
    narrow += ", with a teacher" * bool(job.first_own)
    if plan.on_device:
        place = f"{format_size(sum(plan.on_device.values()))} on the GPU" + f", {place}" * bool(plan.on_disk)
    return {
        "Model": f"{recipe.model}{kind}, "
        f"{format_count(forecast.parameters)} parameters{adapters}; "
        f"{hardware}, precision {forecast.precision}{processes}",
        "Recipe": f"{counted(schedule.steps, 'step')} of {recipe.batch} x {length} ({tokens} tokens); "
        f"{recipe.optimizer}{rank}, lr {schedule.lr:g}{narrow}",
        "Memory": f"{format_size(forecast.peak_bytes)} of {format_size(forecast.budget_bytes)}; "
        f"micro-batch {plan.micro_batch}, {place}{recompute}",
        "Disk": f"up to {format_size(forecast.disk_bytes)}; "
        f"{format_size(forecast.disk_writes_per_day_bytes)} written a day",
        "Time": f"about {format_duration(forecast.seconds)} at {forecast.tokens_per_s:,.0f} tokens/s{until}",
    } | {f"Phase {number}": describe_phase(forecast, phase) for number, phase in enumerate(shown_phases(forecast), 1)}


def short_form(forecast: "Forecast") -> str:
    lines = [f"{name:6}  {text}" for name, text in summary(forecast).items()]
    if forecast.first_step == forecast.schedule.steps:
        return "The run has taken all its steps. Give it more --steps to extend it."
    return "\n".join(lines + [f"Going on from step {forecast.first_step}."] * bool(forecast.first_step))
