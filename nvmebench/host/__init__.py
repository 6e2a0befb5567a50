"""What the drive, kernel, compiler and GPU stack allow."""
