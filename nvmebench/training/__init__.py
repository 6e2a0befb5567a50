"""Real ZeRO-Infinity steps on a synthetic model."""
