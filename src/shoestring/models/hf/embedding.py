"""A transformers encoder as an embedding model.

Stages are found up to a model's last product, and an embedding model has none. So it is given one, which never runs.
"""

import functools
from types import SimpleNamespace
from typing import Any

from torch import nn


@functools.cache
def with_probe(masked_lm: Any) -> Any:
    """A subclass of that `ForMaskedLM` class, whose last product reads the body's last hidden states."""

    def initialise(self: Any, config: Any) -> None:
        masked_lm.__init__(self, config)
        self.probe = nn.Linear(config.hidden_size, 2, bias=False)

    def forward(self: Any, **inputs: Any) -> SimpleNamespace:
        return SimpleNamespace(logits=self.probe(self.base_model(**inputs)[0]))

    # transformers finds a model's code and its conversions by these two names.
    members = {"__init__": initialise, "forward": forward, "__module__": masked_lm.__module__}
    return type(masked_lm.__name__, (masked_lm,), members)
