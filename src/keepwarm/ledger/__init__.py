"""The ledger, with one row for each call: writing rows, storing them and adding them up."""
