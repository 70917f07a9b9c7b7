"""Runs programs on this machine's CPU."""
