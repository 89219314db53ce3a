"""Parts for an agent's context that cannot break its own cache."""
