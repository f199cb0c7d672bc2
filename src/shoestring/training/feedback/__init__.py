"""What learning from preferences and rewards needs of a run: its reference, its samples and its rewards."""
