"""Hook names, and the hooks that are attached to a bridge."""
