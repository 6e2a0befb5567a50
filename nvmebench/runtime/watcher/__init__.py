"""Watches and guards a job that `profile`, `optimize` or `verify` has launched for a few steps."""
