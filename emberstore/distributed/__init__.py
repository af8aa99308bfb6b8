"""Tables sharded over the ranks of torch.distributed. See docs/distributed.md."""

from emberstore.distributed._store import ShardedStore
from emberstore.distributed._table import ShardedTable
from emberstore.distributed._wire import PeerError

__all__ = ["PeerError", "ShardedStore", "ShardedTable"]
