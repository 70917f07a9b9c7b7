"""The command lines: `rabbet`, which starts in `main`, and `rabbet-opt`, which starts in `opt`."""
