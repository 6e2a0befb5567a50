"""Deciding what to measure and what it means: pure logic over a sampler."""
