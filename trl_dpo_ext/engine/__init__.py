"""Turns groups of tokens into log-probabilities, within the memory that is free."""
