"""The commands. Each has its steps and its report here, and its options in `options.py`."""
