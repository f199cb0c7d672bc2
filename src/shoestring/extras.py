"""The optional libraries, which are imported when a feature needs them."""

import importlib
from types import ModuleType

from shoestring.errors import InputError

_PACKAGES = {"docx": "python-docx", "bs4": "beautifulsoup4"}  # by the modules that are named otherwise


class MissingLibrary(InputError):
    def __init__(self, purpose: str, package: str) -> None:
        super().__init__(f"{purpose} needs the {package} package.\nInstall it: pip install {package}")
        self.package = package


def need(module: str, purpose: str) -> ModuleType:
    """Import one of the optional libraries."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise MissingLibrary(purpose, _PACKAGES.get(package, package)) from None
