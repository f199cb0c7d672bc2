"""Resolving settings without a run."""

from shoestring.data.sampling.dataset import DataInfo
from shoestring.settings.schema import Settings
from shoestring.tasks import task_named
from shoestring.training.config.resolve import MachineInfo, resolve


def resolved(**values):
    """The config of a run from scratch on some text."""
    data = DataInfo(samples=1000, longest=64, mean_length=64)
    return resolve(Settings.parse(values), task_named("causal"), None, data, MachineInfo())
