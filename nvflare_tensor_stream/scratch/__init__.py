"""Working files and views of them, a site's copies of tensors, reusable memory, and the cache that outlasts a job.

Start at `folder.py`, which makes the files. `blobs.py` puts tensors in them, and `snapshots.py` maps them.
"""
