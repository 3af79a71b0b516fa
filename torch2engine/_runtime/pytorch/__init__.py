"""The parts of the runtime that need torch."""
