"""Images: from messages and pixel values to tiles, and from tiles to the writes of a job."""
