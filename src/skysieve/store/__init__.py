"""Folders and files: atomic writes, checksums, and the stored format."""
