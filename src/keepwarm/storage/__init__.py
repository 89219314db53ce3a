"""The ledger, and state shared between processes."""
