"""What Muon adds to a step at each preset's own batch: the time of its update, less that of AdamW's.

Each update is taken as a share of the passes of its own steps, so the machine's drift between the runs cancels.
"""

import argparse
import json

from support.weigh import cpu_name, shoestring


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of text")
    parser.add_argument("--models", nargs="+", default=["3m", "6m", "30m", "135m"])
    options = parser.parse_args()
    print(f"On {cpu_name()}")
    print("| Model | Batch | Muon's step (s) | Its update (s) | AdamW's update (s) | Muon adds |")
    print("|---|---|---|---|---|---|")
    for model in options.models:
        command = ["benchmark", options.data, "--model", model, "--seconds", 4, "--json", "--optimizer"]
        muon, adamw = (json.loads(shoestring(*command, name).stdout) for name in ("muon", "adamw"))
        muon_cost, adamw_cost = (run["step_s"] / (run["step_s"] - run["update_s"]) for run in (muon, adamw))
        seconds = f"{muon['step_s']:.2f} | {muon['update_s']:.3f} | {adamw['update_s']:.3f}"
        added = muon_cost / adamw_cost - 1
        print(f"| `{model}` | {muon['batch']} x {muon['seq']} | {seconds} | {added:.0%} |", flush=True)


if __name__ == "__main__":
    main()
