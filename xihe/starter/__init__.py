"""Small data sets generated from model-written tables."""
