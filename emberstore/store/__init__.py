"""Store and Table, which check input, take locks and delegate to the tiers."""
