"""Limits on what a model may hold. Each is far above what real models need."""

NODES = 1_000_000
"""Nodes in all graphs, after local functions are expanded and loops are unrolled."""

RANK = 32
"""Dimensions of one tensor."""

NESTING = 24
"""Subgraphs and functions inside each other."""

ELEMENTS = 2**36
"""Elements of one tensor."""

SPARSE_ELEMENTS = 2**28
"""Elements of a sparse tensor, which is made dense when it is read."""

FOURIER_LENGTH = 2**26
"""Samples of one Fourier transform, whose tables are made during import."""

FOLDED_ELEMENTS = 2**16
"""Elements of a tensor that is computed during import, on the way to a shape or an axis."""

UNROLLED = 4096
"""Trips of a loop that has to be unrolled, and pieces of a sequence."""
