"""Bringing the run.json of an earlier release to today's format. No other code knows those formats."""

from typing import Any

from shoestring.runs import formats

_HEADS = {"masked": "masked_lm", "classify": "sequence_classification"}


def _implied_recipe(values: dict[str, Any]) -> dict[str, Any]:
    """What the earlier release did, where it wrote no setting down."""
    recipe = values["recipe"]
    implied: dict[str, Any] = {"objective": "causal", "state_bits": 32, "weight_bits": 32, "activation_bits": 32}
    implied["overlong"] = "cut"
    if recipe.get("objective") in ("dpo", "kto"):
        implied["sft_weight"] = 0
    if not values.get("base"):
        return implied | {"init_std": 0.02}
    implied |= {"replay": 0, "augment": 0}
    if values["format"] < 3:
        implied["keep_template"] = True
    if "-" not in values["data_fingerprint"]:  # it has no --val, and the usual share
        implied["hold_out"] = 0.05
    if values["format"] < 3 and recipe.get("lora"):
        implied["base_bits"] = 32
    return implied


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """A run that has not begun has no recipe to keep."""
    if values["format"] == formats.RUN or not (values.get("recipe") and values.get("data_fingerprint")):
        return values | {"format": formats.RUN}
    recipe = _implied_recipe(values) | values["recipe"]
    return values | {
        "format": formats.RUN,
        "recipe": recipe,
        "head": _HEADS.get(recipe["objective"], "causal_lm"),
        "has_older_tokens": True,
        "chat_cache_key": [3] if values["format"] == 3 else [],
    }
