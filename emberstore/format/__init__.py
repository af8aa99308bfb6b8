"""Bytes only: the row layout, manifests and Arrow columns."""
