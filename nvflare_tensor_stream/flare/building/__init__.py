"""What users call to build a job or a federation."""
