"""What crosses the link: payloads, manifests, plans and messages. No NVFlare and no I/O."""
