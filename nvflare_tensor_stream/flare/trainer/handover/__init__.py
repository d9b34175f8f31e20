"""Hands a task to a trainer in a process of its own, and takes its result back, through files that both can map."""
