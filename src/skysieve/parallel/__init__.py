"""Parallel maps over independent tasks, on this machine or on a cluster."""
