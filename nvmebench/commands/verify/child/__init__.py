"""What runs inside a process that trains."""
