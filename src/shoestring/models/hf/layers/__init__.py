"""Our code in place of some of the layers and functions of transformers."""
