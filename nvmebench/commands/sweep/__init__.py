"""`sweep`: measure a grid of settings on a drive, and confirm the best."""
