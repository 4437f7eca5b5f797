"""The routes that connected bridges use."""
