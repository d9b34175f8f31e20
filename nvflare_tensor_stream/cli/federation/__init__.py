"""Sees a job through on a real federation."""
