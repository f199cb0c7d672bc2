"""All that differs between Linux, macOS and Windows: memory, signals and files."""
