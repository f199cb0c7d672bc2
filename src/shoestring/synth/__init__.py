"""What the model that a run begins with writes for it. All is written before step 1, and only read afterwards."""
