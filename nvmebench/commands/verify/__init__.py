"""Timing real ZeRO-Infinity steps."""
