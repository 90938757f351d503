"""A run as a torch.export program, which needs only PyTorch."""
