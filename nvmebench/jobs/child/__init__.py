"""What runs as a job of nvmebench's own. Like every package of this name, it imports torch."""
