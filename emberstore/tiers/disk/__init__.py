"""The disk tier. These names are its one door: nothing outside knows of RocksDB, runs or files."""

from emberstore.tiers.disk.checkpoint import Checkpoint
from emberstore.tiers.disk.rocks_guards import before_opening
from emberstore.tiers.disk.tier import DiskTable, DiskTier

__all__ = ["Checkpoint", "DiskTable", "DiskTier", "before_opening"]
