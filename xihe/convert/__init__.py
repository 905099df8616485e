"""Writing a model for other engines, and checking what was written."""
