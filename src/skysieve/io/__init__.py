"""Readers of fields, tables, masks and catalogues."""
