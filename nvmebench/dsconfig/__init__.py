"""Reading, editing, checking and sizing DeepSpeed configs."""
