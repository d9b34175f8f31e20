"""What lives on disk: received results, replicas and residuals."""
