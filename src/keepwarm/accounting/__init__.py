"""What a call cost: its record, its price, its miss, and the budgets that it counts toward."""
