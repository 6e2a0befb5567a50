"""`init`: write a complete config for someone who has none."""
