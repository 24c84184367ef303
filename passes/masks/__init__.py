"""Reads what each mask means."""
