"""The options of `predict` and `eval` that are for an embedding model or a reranker."""

import os
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from shoestring.errors import InputError
from shoestring.settings.declaration import Checked, flag
from shoestring.settings.values import Positive
from shoestring.tasks.heads.search import SearchTask
from shoestring.tasks.task import Task


def _as_list(value: object) -> object:
    """One string is a path. In a list, strings are the passages themselves."""
    return [Path(value)] if isinstance(value, str | os.PathLike) else value


class SearchOptions(Checked):
    TOP: ClassVar[int] = 5

    passages: Annotated[list[str] | list[Path], BeforeValidator(_as_list), Field(min_length=1)] | None = None
    passage_column: str | None = None
    top: Positive | None = None
    prompt_name: Literal["query", "passage"] | None = None

    @property
    def texts(self) -> list[str]:
        return [each for each in self.passages or () if isinstance(each, str)]

    @property
    def paths(self) -> list[str]:
        return [str(each) for each in self.passages or () if isinstance(each, Path)]

    def require_effect(self, task: Task) -> None:
        if (given := list(self.model_dump(exclude_none=True))) and not isinstance(task, SearchTask):
            raise InputError(f"{flag(given[0])} is for an embedding model or a reranker.\nLeave it out.")
        if self.texts and all(map(os.path.isfile, self.texts)):
            raise InputError(
                "a list of strings is the passages themselves, and these name files.\nGive each as a Path."
            )
        if self.top and not self.passages:
            raise InputError("--top has no effect without --passages.\nName the file to search.")
        if self.passage_column and not self.paths:
            raise InputError("--passage-column has no effect without --passages.\nName the file to search.")
        if self.prompt_name and (self.passages or "query_prompt" not in task.settings):
            raise InputError("--prompt-name has an effect only on an embedding model's vectors.\nLeave it out.")
