"""Runs programs through the CUDA driver API, on a GPU or on the simulator."""
