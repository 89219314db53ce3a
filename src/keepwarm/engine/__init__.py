"""One call's life, with no I/O. Start at `core.py` for `Engine`, and `call.py` for the steps."""
