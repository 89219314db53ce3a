"""One call's life: read, plan, write, meter."""
