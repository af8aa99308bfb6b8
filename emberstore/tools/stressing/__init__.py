"""`emberstore stress`: build a large table, train it, measure it and check every row.

Nothing here holds an array as long as the table. A row is known by its number, from 0 to
`rows - 1`, and its id, initial vector and gradients are functions of that number and the seed.
`run` feeds the `workload` to a store, and `checking` replays it with the `reference` optimizers.
"""
