"""Both ends of downloads and uploads. Nothing here imports NVFlare.

Start with `client/client.py` and `server/server.py`. The two ends share the loops in `sending.py` and `receiving.py`.
"""
