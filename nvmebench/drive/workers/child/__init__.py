"""What runs inside a worker. Only code in a `child` package or module may import torch."""
