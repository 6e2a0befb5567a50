"""`verify`: time the real steps of two configs, or test whether a config's checkpoints resume."""
