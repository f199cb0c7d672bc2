"""What a display may watch. Remarks and warnings go to the `shoestring` logger instead."""

from typing import TYPE_CHECKING

from shoestring.runs.comparison import Comparison
from shoestring.runs.metrics import Row

if TYPE_CHECKING:
    from shoestring.training.estimate.forecast import Forecast


class Observer:
    """This one sees nothing. An observer never changes the run."""

    def progress(self, task: str, done: int, total: int) -> None:
        """Work before the first step. A total of 0 is unknown."""

    def started(self, forecast: "Forecast", *, validates_on_taught: bool = False) -> None:
        pass

    def length_changed(self, steps: int) -> None:
        """The run now ends at that step."""

    def recorded(self, row: Row) -> None:
        """A line of metrics.jsonl."""

    def compared(self, comparison: Comparison) -> None:
        """At the end of a fine-tune."""
