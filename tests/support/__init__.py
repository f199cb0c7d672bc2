"""What tests and benchmarks share. `from support import NAME` gives a name of common.py."""

import importlib


def __getattr__(name):
    # On first use, so that a benchmark's peer, which imports support.weigh, is not weighed with Shoestring loaded.
    return getattr(importlib.import_module("support.common"), name)
