"""All use of NVFlare's private API, in a file for each feature. `feature.py` says how it is checked."""
