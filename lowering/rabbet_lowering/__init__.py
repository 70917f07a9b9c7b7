"""Every pass, pattern and schedule, from the `rabbet` dialect down to machine code and PTX.

`phases` gives their order, and is the place to start reading. Nothing is imported here, so that a
cached program can start without MLIR.
"""
