"""The settings of factors and growth."""
