"""Every file in a --save_dir: roles, adapters and runs. find.py is the way to them."""
