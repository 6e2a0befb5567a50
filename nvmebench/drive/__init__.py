"""Measuring reads and writes on a drive, and searching for its best `aio` values."""
