"""Data and formats that all layers share. Imports no torch."""
