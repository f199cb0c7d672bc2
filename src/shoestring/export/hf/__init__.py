"""Hugging Face folders, for transformers and PEFT."""
