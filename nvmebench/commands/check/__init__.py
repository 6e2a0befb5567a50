"""`check`: say whether a config will run, and what it will cost."""
