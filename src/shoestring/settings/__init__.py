"""What a user asks for (`Settings`), and what that resolves to (`RunConfig`)."""

RUN_FORMAT = 4  # of run.json and config.toml
