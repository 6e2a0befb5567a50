"""The I/O itself, through DeepSpeed's handles. Runs in workers."""
