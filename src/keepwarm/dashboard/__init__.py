"""The web page of `keepwarm dashboard`. It reads the ledger as `report` does, and never writes."""
