"""What `compare.py` is made of: it starts the systems, loads them in turn and reports."""
