"""Building a graph: `Graph`, `Tensor`, dtypes, shapes and origins. Nothing here compiles."""
