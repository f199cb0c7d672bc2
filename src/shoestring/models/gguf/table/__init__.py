"""What the tables of the architectures are made of."""
