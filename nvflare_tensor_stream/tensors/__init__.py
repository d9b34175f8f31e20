"""A payload's tensors: their descriptions, their bytes on any device, and facts about their values.

Start at `spec.py`.
"""
