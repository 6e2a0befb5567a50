"""What the experiments that time reads and writes share."""
