"""From files, folders and datasets to the prompts that run."""
