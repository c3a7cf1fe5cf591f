"""Step execution: the task cache, job scheduling and locks."""
