"""Reading and writing models, and the resume folder."""
