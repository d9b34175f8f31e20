"""Estimates what a job will cost before it runs. Start with `costs.py`, which has the formulas."""
