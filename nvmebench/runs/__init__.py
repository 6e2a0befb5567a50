"""A run: its folder and journal, carrying it out within its budgets, resuming it, and the migrations of its files."""
