"""Worker processes, their typed messages and their scratch folders."""
