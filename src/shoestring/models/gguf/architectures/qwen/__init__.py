"""Qwen2, Qwen3 and Qwen3.5, dense and with experts."""
