"""From records to cached tokens, samples and batches."""
