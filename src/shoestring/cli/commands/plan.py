"""`plan`."""

import json
import time

from shoestring.cli.arguments import Config, Json
from shoestring.cli.flags import Data, takes_settings
from shoestring.display.console import print_table
from shoestring.display.forecast import summary
from shoestring.runs.config_file import gather
from shoestring.settings.schema import FLAGS
from shoestring.settings.units import format_size


def _download_bytes(model: str) -> int | None:
    """Of the weights that `train` would fetch from the Hub. None if the Hub cannot be asked."""
    import huggingface_hub

    from shoestring.data import hub
    from shoestring.models.saved import locate

    if not hub.looks_like_a_name(model) or not (folder := locate(model)).is_dir():
        return 0
    missing = [file for file in hub.weight_files(folder) if not (folder / file).exists()]
    urls = [huggingface_hub.hf_hub_url(model, file, revision=folder.name) for file in missing]
    try:
        return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls)
    except Exception:  # the client passes on those of its network library
        return None


@takes_settings(FLAGS)
def plan(*data: Data, config: Config = None, as_json: Json = False, **settings: object) -> None:
    """Show the memory, disk and time that `train` would take with these settings. Trains nothing."""
    began = time.monotonic()
    given = gather({"data": data or None} | settings, config)
    from shoestring.training.estimate.dry_run import plan_training

    forecast = plan_training(given, began)
    largest = forecast.largest_plan
    parts = {"Python and PyTorch": largest.unpooled, **largest.pooled}
    download = _download_bytes(given.model) if given.model else 0
    if as_json:
        faster = forecast.faster
        names = (
            "peak_bytes",
            "budget_bytes",
            "disk_bytes",
            "disk_writes_per_day_bytes",
            "tokens_per_s",
        )
        shown = {"params": forecast.parameters, **{name: getattr(forecast, name) for name in names}}
        shown |= {
            "seconds": forecast.whole_seconds,
            "seconds_by_part": {"steps": forecast.seconds, **forecast.other_work._asdict()},
            "download_bytes": download,
            "steps": forecast.schedule.steps,
            "micro_batch": forecast.plan.micro_batch,
            "memory_bytes": parts,
            "faster": faster and {"flags": faster.flags, "seconds": faster.seconds + sum(forecast.other_work)},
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
    print_table(summary(forecast) | ({"Download": format_size(download)} if download else {}))
    print("\nMemory by part")
    print_table({f"  {name}": f"{format_size(size):>8}" for name, size in parts.items()})
