"""Frozen matrices that are not floats: our packed 8-bit rows, and the block types of GGUF files."""
