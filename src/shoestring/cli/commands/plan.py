"""`plan`."""

import json

from shoestring.cli.arguments import Config, Json
from shoestring.cli.flags import Data, takes_settings
from shoestring.display.console import print_table
from shoestring.display.forecast import summary
from shoestring.runs.config_file import gather
from shoestring.settings.schema import FLAGS
from shoestring.settings.units import format_size


@takes_settings(FLAGS)
def plan(*data: Data, config: Config = None, as_json: Json = False, **settings: object) -> None:
    """Show the memory, disk and time that `train` would take with these settings. Trains nothing."""
    given = gather({"data": data or None} | settings, config)
    from shoestring.training.estimate.dry_run import plan_training

    forecast = plan_training(given)
    largest = forecast.largest_plan
    parts = {"Python and PyTorch": largest.unpooled, **largest.pooled}
    if as_json:
        names = (
            "peak_bytes",
            "budget_bytes",
            "disk_bytes",
            "disk_writes_per_day_bytes",
            "tokens_per_s",
            "seconds",
        )
        shown = {"params": forecast.parameters, **{name: getattr(forecast, name) for name in names}}
        shown |= {
            "steps": forecast.schedule.steps,
            "micro_batch": forecast.plan.micro_batch,
            "memory_bytes": parts,
            "faster": forecast.faster and forecast.faster._asdict(),
            "phases": [
                {
                    "first_step": phase.steps.start,
                    "params": phase.setup.job.model.parameters,
                    "peak_bytes": phase.plan.peak_bytes,
                    "tokens_per_s": forecast.step_tokens / forecast.step_s / phase.cost,
                }
                for phase in forecast.phases
            ],
        }
        print(json.dumps(shown))
        return
    print_table(summary(forecast))
    print("\nMemory by part")
    print_table({f"  {name}": f"{format_size(size):>8}" for name, size in parts.items()})
