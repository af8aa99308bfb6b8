"""Store and Table, which check input and delegate to the tiers."""
