"""From a source to a model that runs: `compile`, its options, the cache, `Model` and `jit`."""
