"""Where users keep a DeepSpeed config, and what their launchers make of it."""
