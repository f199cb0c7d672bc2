"""The default peak learning rate. benchmarks/sweeps/ has the runs behind it."""

from shoestring.runs.record import HeadKind
from shoestring.settings.run_config import RunConfig

# At width 128, for dense and for ternary weights.
_BASE_LR = {
    "adamw": (2e-3, 3e-3),
    "muon": (1e-2, 1.2e-2),
    "adam-mini": (1e-3, 1.5e-3),
    "galore": (1.6e-2, 1.6e-2),
    "galore-mini": (1.2e-2, 1.6e-2),
    "apollo": (8e-3, 1.2e-2),
    "apollo-mini": (4e-3, 5e-3),
}


def _fine_tuning_lr(config: RunConfig, width: int, head: HeadKind) -> float:
    """Adapters on a model that writes text take about ten times the full rate (Schulman 2025)."""
    if not config.lora_alpha:
        return 0.1 / width
    if head == "causal_lm":
        return float(min(1.2 / width, 0.003) * (32 / config.lora_alpha) ** 0.5)
    return float(0.015 / width**0.5)


def default_lr(config: RunConfig, width: int, head: HeadKind, *, is_encoder: bool) -> float:
    """From scratch it falls with the root of the width. Fine-tuning takes far less."""
    has_much_to_relearn = config.ternary or config.reshaping.factors
    if config.is_tuning and not has_much_to_relearn:
        return _fine_tuning_lr(config, width, head) * (4 if config.optimizer.startswith("galore") else 1)
    dense, ternary = _BASE_LR[config.optimizer]
    lr: float = (ternary if config.ternary else dense) * (128 / width) ** 0.5
    if is_encoder:  # its norms come after the residual sums, which is less stable
        lr /= 2
    return lr / 4 if config.is_tuning else lr
