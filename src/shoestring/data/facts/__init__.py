"""Tables of facts: recognising one, and making the examples that teach it in other words and test it."""
