"""Accounts for the memory at one moment: what each part is, what made it, what holds it, and whether it is needed."""
