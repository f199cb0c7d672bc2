"""Training and loading tokenizers."""
