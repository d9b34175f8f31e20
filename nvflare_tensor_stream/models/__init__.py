"""A trainer's own model: building it from the job's description, loading a task into it, and comparing the two.

Start at `binding.py`. Nothing here knows NVFlare, and `flare/trainer/fit.py` decides when each part runs.
"""
