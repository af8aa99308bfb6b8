"""A table over a cache and a disk tier: promotion, demotion, prefetching, expiry and commits."""
