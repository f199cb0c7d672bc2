"""Reading users' files as streams of records."""
