"""Timing DDP and FSDP2 checkpoints."""
