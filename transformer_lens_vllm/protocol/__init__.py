"""What both sides of a boundary know: the plain data that crosses it, and the arithmetic that either side does."""
