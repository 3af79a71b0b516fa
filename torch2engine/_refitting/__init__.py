"""New weights for a finished engine."""
