"""Bradley-Terry figures, the score table and the report."""
