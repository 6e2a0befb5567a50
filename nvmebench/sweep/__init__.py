"""A sweep from definition to result."""
