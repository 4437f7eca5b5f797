"""OpenAI's routes, with the `lens` field."""
