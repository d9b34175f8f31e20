"""What the process needs of its machine: threads, memory, the cycle collector, files, and text for people.

Each module is small and has one job. Start at `workers.py`, the pool of threads.
"""
