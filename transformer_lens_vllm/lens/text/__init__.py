"""From prompts in any form to a batch of token ids, and back to text."""
