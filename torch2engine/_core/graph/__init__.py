"""ONNX graphs: reading, analysing, simplifying and editing them. Imports no torch."""
