"""Working out an overlay from a loaded model's modules and a traced pass."""
