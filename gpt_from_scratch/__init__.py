"""A GPT on NumPy or CuPy alone, with every gradient written out. Read ops.py, attention.py, then model.py."""
