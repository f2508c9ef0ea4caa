"""Running a job's work in a child process, and retrying it."""
