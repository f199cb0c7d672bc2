"""The update seam: a rule changes one weight, given its gradient and its state."""
