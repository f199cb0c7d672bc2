"""The objective seam: what runs before a step, and the loss on the head's output."""
