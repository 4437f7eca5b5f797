"""Tools for writing and checking overlays."""
