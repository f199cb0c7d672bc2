"""Loss and gradients of a tiny random model of every causal and masked type in transformers, beside transformers' own.

Each is saved and opened as a user's would be, and takes samples of unequal length in one step. Exit code 1 means that
some model was accepted and then computed something else.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers
from support.tiny_models import TYPES, differences, our_engine, random_batch, their_gradients, tiny_model

from shoestring import InputError
from shoestring.models.hf_config import from_hf_config

LOSS_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 2e-3


def without_a_reference(model_type: str, objective: str, failure: Exception) -> tuple[str, str]:
    """transformers itself fails to run a tiny one on text, so its default config is given as a user's would be."""
    said = f"{type(failure).__name__}: {' '.join(str(failure).split())[:160]}"
    try:
        from_hf_config({"model_type": model_type, "architectures": [TYPES[objective][model_type]]}, "it")
    except InputError as error:
        return "refused", str(error).splitlines()[0]
    return "untried", f"no tiny model could be made ({said})"


def compare(model_type: str, objective: str, folder: Path) -> tuple[str, str]:
    """Return the outcome, and its details."""
    batch = random_batch(objective)
    try:
        model = tiny_model(model_type, objective)
        model.save_pretrained(folder)
        model = type(model).from_pretrained(folder, dtype=torch.float32)
        theirs = their_gradients(model, batch)
    except Exception as error:
        return without_a_reference(model_type, objective, error)
    try:
        engine = our_engine(folder)
    except InputError as error:
        return "refused", str(error).splitlines()[0].replace(f"{folder} ", "")
    loss, gradient = differences(engine, model, batch, theirs)
    outcome = "matches" if loss < LOSS_TOLERANCE and gradient < GRADIENT_TOLERANCE else "WRONG"
    padded = sum(stage.pads for stage in engine.model.body)
    return outcome, f"loss {loss:.0e}, gradients {gradient:.0e}, {len(engine.model.body)} stages, {padded} padded"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="default: all")
    parser.add_argument("--json", type=Path, help="write the outcomes there too")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    rows = []
    for objective, types in TYPES.items():
        for model_type in (name for name in types if name in (arguments.types or types)):
            began = time.monotonic()
            with tempfile.TemporaryDirectory() as folder:
                try:
                    outcome, details = compare(model_type, objective, Path(folder))
                except Exception as error:
                    if len(arguments.types) == 1:
                        raise
                    outcome, details = "WRONG", f"{type(error).__name__}: {error}"[:200]
            rows.append({"objective": objective, "type": model_type, "outcome": outcome, "details": details})
            print(*rows[-1].values(), f"{time.monotonic() - began:.1f} s", sep="\t", flush=True)
    for objective in TYPES:
        outcomes = [row["outcome"] for row in rows if row["objective"] == objective]
        print(objective, {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))})
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    sys.exit(any(row["outcome"] == "WRONG" for row in rows))


if __name__ == "__main__":
    main()
