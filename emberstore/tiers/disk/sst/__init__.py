"""RocksDB's table files, written, searched and merged in compiled code.

No id becomes a Python object, and every block is checked against its checksum before it is used.
"""
