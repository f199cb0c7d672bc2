"""A model's answer or label for each row of a user's files."""
