"""The forward passes of PyG's modules on the fused ops, for one module or for K stacked ones."""
