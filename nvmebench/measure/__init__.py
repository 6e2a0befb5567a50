"""Doing the I/O: worker processes, engines, ranks and scratch folders."""
