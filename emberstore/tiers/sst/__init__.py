"""Batched reads straight from RocksDB's table files, at about half the cost of its own.

RocksDB writes, merges and scans the files. This package only looks ids up in them, in compiled
code and without a Python object for each. Every block is checked against its checksum. Whatever
it does not recognize or cannot verify, it leaves to RocksDB, which answers or names the damage.
"""
