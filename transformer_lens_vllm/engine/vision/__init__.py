"""The vision tower, which makes the vectors that stand in the stream for an image."""
