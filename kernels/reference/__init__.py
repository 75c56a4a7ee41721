"""The reference back end, in plain PyTorch. It defines what every op computes."""
