"""What a trained mixture's experts do: figures, pictures and the report."""
