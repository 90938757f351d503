"""GraphMETRO: a mixture of experts that each undo one kind of shift."""
