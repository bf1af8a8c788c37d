"""Field tracking, role inference and the feature layout."""
