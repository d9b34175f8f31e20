"""Both ends of downloads and uploads. No NVFlare."""
