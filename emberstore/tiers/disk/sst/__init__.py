"""RocksDB's table files, written and searched in compiled code, with no Python object for an id.

RocksDB ingests, merges and scans the files. A search checks every block against its checksum.
Whatever it does not recognize or cannot verify, it leaves to RocksDB, which answers or names the
damage.
"""
