"""Field paths, scalars, timestamps and the limits on one event."""
