"""The memory that the page offers. What the user allows is for the page and the run together."""

from collections.abc import Mapping

import psutil

from shoestring.settings.units import format_size
from shoestring.system.machine import free_bytes

PAGE_MB = 80  # the most that the server takes; tests/ui/test_browser.py weighs it
_GIGABYTES = (1, 2, 4, 8, 16, 32)


def budget_choices() -> dict[str, str]:
    """Titles by value. A run that is given none takes what is free as it begins, which the page's share is not."""
    fitting = (size for size in _GIGABYTES if size * 10**9 < psutil.virtual_memory().total)
    return {"": f"What is free ({format_size(free_bytes())} now)"} | {str(size): f"{size} GB" for size in fitting}


def memory_setting(typed: Mapping[str, str]) -> str | None:
    chosen = typed.get("budget", "")
    return f"{1000 * int(chosen) - PAGE_MB}MB" if chosen in map(str, _GIGABYTES) else None
