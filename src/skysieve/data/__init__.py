"""Simulations, their readers and their split."""
