"""What crosses a boundary, as plain data: between the bridge and a backend, and between an engine and its ranks."""
