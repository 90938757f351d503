"""The baselines, one to a file. docs/baselines.md has their sources."""
