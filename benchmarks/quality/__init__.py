"""What the trained models are worth, and whether results agree with a reference."""
