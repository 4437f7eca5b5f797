"""From the arguments of `generate` and the streams to a job, and from its tokens to what the user gets."""
