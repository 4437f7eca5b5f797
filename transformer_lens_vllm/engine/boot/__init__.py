"""From a checkpoint and a user's options to a running engine that has passed the boot check."""
