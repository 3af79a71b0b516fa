"""Range guards: tests in the graph for inputs that it would answer wrongly. docs/guards.md describes them."""
