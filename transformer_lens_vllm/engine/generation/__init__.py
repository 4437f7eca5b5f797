"""A generation's tokens as they arrive, and the rules that end it."""
