"""From a call's arguments to a `JobSpec`, and from its `JobResult` to what the user gets."""
