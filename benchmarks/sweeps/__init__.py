"""The searches behind default settings. README.md has their logs."""
