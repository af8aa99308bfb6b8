"""The disk tier. These names are its one door: nothing outside knows of RocksDB, runs or files."""

from emberstore.tiers.disk.checkpoint import Checkpoint
from emberstore.tiers.disk.difference import Difference
from emberstore.tiers.disk.tier import DiskTable, DiskTier, DiskView

__all__ = ["Checkpoint", "Difference", "DiskTable", "DiskTier", "DiskView"]
