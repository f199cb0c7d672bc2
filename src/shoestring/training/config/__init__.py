"""From what was asked for to a `RunConfig`. All of it is pure: it reads no file and no clock."""
