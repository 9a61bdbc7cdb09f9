"""Misspecification and coverage tests, as functions on arrays."""
