"""What a call to a model looks like, and which calls an engine accepts. Imports no torch."""
