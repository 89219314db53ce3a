"""Where to cache, for how long, and whether to ping. Start at `planner.py`."""
