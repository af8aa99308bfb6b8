"""The bytes of rows, manifests, snapshots and vector files."""
