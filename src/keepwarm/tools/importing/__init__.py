"""`keepwarm import`: reads the logs that coding agents keep, and adds their calls to the ledger."""
