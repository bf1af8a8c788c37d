"""Learning from labels that arrive after an event was scored."""
