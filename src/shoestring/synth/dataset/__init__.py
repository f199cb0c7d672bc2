"""`synth`: a model writes a file of training data from documents, a table, or inputs without answers."""
