"""A page over the ledger. It reads what the report reads, and writes nothing."""
