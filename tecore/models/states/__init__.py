"""What layers keep for each sequence, and the pools of memory that it lies in."""
