"""Every op in plain PyTorch: the definition that the kernels are tested against."""
