"""Passes of independent tasks, on this machine or on a cluster."""
