"""Launching a training job for a few steps, under a guard, and reading what it did."""
