"""The job that stands in for a user's script."""
