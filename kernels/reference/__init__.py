"""Plain PyTorch. It defines what every op computes."""
