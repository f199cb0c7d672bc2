"""All printing to the terminal."""
