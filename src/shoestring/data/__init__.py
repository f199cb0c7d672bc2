"""Files to documents to tokens to batches, all as streams. Nothing here needs torch."""

from collections.abc import Callable

# Told a task's name, how much of it is done and how much there is.
OnProgress = Callable[[str, int, int], None]
