"""`grad` and `vmap`: each traces a function, and builds it again by a table of rules."""
