"""The commands that advise instead of measuring: `init`, `apply`, `check` and `doctor`."""
