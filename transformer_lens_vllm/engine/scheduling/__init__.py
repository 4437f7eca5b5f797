"""When a job runs, and in which lane."""
