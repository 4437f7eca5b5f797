"""The memory that captures land in."""
