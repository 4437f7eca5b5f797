"""A harvest on disk: its manifest and its shards."""
