"""Fronts for programs written for mxrec or for Paddle's sparse tables. See docs/migration.md.

This package imports no framework; `mxrec` and `paddle` each import their own.
"""
