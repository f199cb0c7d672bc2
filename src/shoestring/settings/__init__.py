"""What a user asks for (`Settings`), and what it resolves to (`Recipe`, `Schedule`)."""
