"""The interfaces of mxrec and of Paddle's sparse tables, over a store. See docs/migration.md.

This package imports no framework; `mxrec` and `paddle` each import their own.
"""
