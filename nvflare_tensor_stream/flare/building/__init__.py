"""What users call to build a job or a federation. Start with `enable.py`, and then read `recipe.py`."""
