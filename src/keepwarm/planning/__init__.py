"""Where to cache, and for how long."""
