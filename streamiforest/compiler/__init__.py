"""Numba kernel decorators, their disk cache and the SIMD type."""
