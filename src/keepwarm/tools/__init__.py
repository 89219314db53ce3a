"""The work behind the commands: analysing traffic offline, importing logs and probing a host."""
