"""`hardware`, `benchmark` and `autotune`."""

import json
import math
import shlex
from pathlib import Path
from typing import Annotated, Any

import tomlkit
from cyclopts import Parameter

from shoestring.cli.arguments import Config, Json
from shoestring.cli.flags import Data, takes_settings
from shoestring.display.console import print_table, say, show
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.runs.config_file import gather
from shoestring.runs.folder import without_secrets
from shoestring.settings.schema import FLAGS
from shoestring.settings.units import counted, format_size
from shoestring.system.files import existing_parent, write_text

Seconds = Annotated[
    float, Parameter(help="How long to time steps for; at least one is timed. Default: 10.", metavar="X")
]


def _rates(rates: dict[str, float]) -> str:
    return ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in rates.items()) + " G a second"


def hardware(
    *,
    scratch: Annotated[str, Parameter(help="Measure this folder's disk. Default: the current one's.")] = ".",
    as_json: Json = False,
) -> None:
    """Show what this machine has, and measure its cores and its disk."""
    from shoestring.training.estimate.hardware import describe

    folder = existing_parent(Path(scratch).expanduser())
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.\nGive --scratch a folder on the disk to measure.")
    found = describe(folder)
    if as_json:
        print(json.dumps(found))
        return
    limit = found["container_limit_bytes"]
    disk = found["disk_bytes_per_s"]
    cards = [
        f"{card['name']}, {format_size(card['memory_bytes'])}, {'' if card['bf16'] else 'no '}bf16"
        for card in found["accelerators"]
    ]
    rows = {
        "CPU": f"{found['cpu']}; {counted(found['cores'] or 0, 'core')}, {counted(found['logical_cores'], 'thread')}",
        "Features": " ".join(found["features"]) or "none that the kernels use",
        "Memory": f"{format_size(found['memory_bytes'])}, {format_size(found['free_memory_bytes'])} free; "
        + (f"the container's limit is {format_size(limit)}" if limit else "no container limit"),
        "Kernels": f"{found['kernel']}, of {', '.join(found['kernels'])}",
        "Install": found["shortcoming"] or f"complete; the kernels use {counted(found['threads'], 'thread')}",
        "Precision": "auto is {dense} for dense weights, {ternary} for ternary, and {tuning} for a fine-tune".format(
            **found["precision"]
        ),
        "Peak": f"{found['peak_flops'] / 1e9:,.0f} GFLOP/s in float32",
        "Ceilings": _rates(found["ceilings"]) if found["ceilings"] else "",
        "Products": _rates(found["product_flops"]),
        "Disk": f"{format_size(found['disk_free_bytes'])} free, "
        + (f"{format_size(disk)}/s" if disk else "not writable")
        + ("; it is held in RAM" if found["disk_is_ram"] else ""),
        "GPU": "; ".join(cards) or "none",
    }
    print_table({name: text for name, text in rows.items() if text})


def _checked(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise InputError(f"--seconds cannot be {seconds}.\nGive a number such as 10.")
    return seconds


def _execution(result: dict[str, Any]) -> str:
    text = "precision {precision}, micro-batch {micro_batch}, ".format(**result) + counted(result["threads"], "thread")
    return ", ".join([text, *(name for name in ("recompute", "compile") if result[name])])


@takes_settings(FLAGS)
def benchmark(
    *data: Data, config: Config = None, seconds: Seconds = 10, as_json: Json = False, **settings: object
) -> None:
    """Time real steps with `train`'s settings, and show where the time goes. Keeps nothing."""
    given = gather({"data": data or None} | settings, config)
    seconds = _checked(seconds)
    from shoestring.training.estimate.benchmark import benchmark as measure
    from shoestring.training.estimate.trial import PHASES

    with Display() as display:
        result = measure(given, seconds, display)
    if as_json:
        print(json.dumps(result))
        return
    step_s = result["step_s"]
    hardware = f"{result['kernel']} kernels" if result["device"] == "cpu" else result["device"]
    print_table(
        {
            "Model": "{model}, {batch} x {seq}; ".format(**result) + f"{hardware}, {_execution(result)}",
            "Speed": f"{result['tokens_per_s']:,.0f} tokens/s; {step_s:.3g} s a step, the mean of {result['steps']}",
            "MFU": f"{result['mfu']:.0%} of the measured float32 peak, {result['peak_flops'] / 1e9:,.0f} GFLOP/s",
            "Memory": f"{format_size(result['peak_bytes'])} at the peak, of {format_size(result['budget_bytes'])}",
        }
    )
    print("\nTime by part")
    parts = {name.replace("_", " "): result[f"{name}_s"] for name in PHASES}
    print_table({f"  {name}": f"{part:8.3f} s {part / step_s:4.0%}" for name, part in parts.items()})


@takes_settings(FLAGS)
def autotune(
    *data: Data,
    config: Config = None,
    seconds: Seconds = 10,
    write: Annotated[str, Parameter(help="The config to write. Default: tuned.toml.", metavar="PATH")] = "tuned.toml",
    as_json: Json = False,
    **settings: object,
) -> None:
    """Find the fastest execution settings for a recipe, and write them as a config. The recipe does not change."""
    given = gather({"data": data or None} | settings, config)
    target = Path(write).expanduser()
    if target.exists() or not target.parent.is_dir():
        cause = "already exists" if target.exists() else "is in a folder that does not exist"
        raise InputError(f"{target} {cause}.\nName another file with --write.")
    from shoestring.training.estimate.benchmark import autotune as tune

    def report(result: dict[str, Any]) -> None:
        say(f"{result['tokens_per_s']:9,.0f} tokens/s in {format_size(result['peak_bytes'])}: {_execution(result)}")

    found, gain = tune(given, _checked(seconds), report)
    write_text(target, tomlkit.dumps(without_secrets(given.changed(**found, mirror=None))))
    if as_json:
        print(json.dumps({"config": str(target), "settings": found, "gain": gain}))
        return
    print(f"{gain:.2f} times the default speed." if gain > 1 else "Nothing was clearly faster than the defaults.")
    show(f"Train with: shoestring train --config {shlex.quote(str(target))}{'' if given.out else ' --out RUN'}")
    if given.mirror or given.notify:
        say("--mirror and --notify may hold secrets, so they are not in the config. Give them again.")
