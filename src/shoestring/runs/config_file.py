"""`--config`."""

import os
from collections.abc import Mapping
from pathlib import Path

from shoestring.runs.folder import RunFolder
from shoestring.settings.rewards import require_named_code
from shoestring.settings.schema import Settings, StrPath, read_config


def gather(values: Mapping[str, object], config: StrPath | None) -> Settings:
    """Flags or arguments, over the config file if there is one. A run's own file has the run's recipe behind it."""
    given = Settings.parse(values)
    if config is None:
        return given
    written = read_config(Path(config))
    folder = RunFolder(Path(config).parent)
    if not written.format and Path(config).name == folder.config_file.name and folder.has_started:
        written = written.over(folder.settings())
    settings = given.over(written)
    require_named_code(settings.reward, given.reward, os.fspath(config))
    return settings
