"""`keepwarm replay`: prices past traffic under settings and policies that it never ran with.

Requests whose text is at hand go through the real engine and the simulator. Rows of the ledger have
no text, so they become layouts, which go straight to the planner and `cache/bill.py`.
"""
