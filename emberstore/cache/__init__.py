"""The hot tier: index, row arena, replacement policy and compiled kernels. No I/O."""
