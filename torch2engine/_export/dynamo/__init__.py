"""The exporter built on torch.export."""
