"""Reading and writing models: checkpoints, Hugging Face folders, adapters, the Hub's cache and the resume folder.

Start at `start.py`, which makes a job's first model. `files.py` reads and writes the safetensors files.
"""
