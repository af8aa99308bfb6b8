"""The RocksDB tier and its commits; promotion, demotion, write-behind and expiry."""
