"""Numerical building blocks, compiled with numba."""
