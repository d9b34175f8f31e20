"""What the process needs of its machine: memory, processors, the cycle collector and atomic files."""
