"""Wrappers around the loaded modules, one file for each kind of hook."""
