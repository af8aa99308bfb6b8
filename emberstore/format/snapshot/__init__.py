"""Snapshots: a msgpack manifest and Arrow IPC files. See docs/snapshots.md."""
