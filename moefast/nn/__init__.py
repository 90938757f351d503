"""Layers over K experts, built from the ops."""
