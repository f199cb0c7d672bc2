"""Which column of a row plays which role, and the record that they make together."""
