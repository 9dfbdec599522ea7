"""The reference model, and the store of its scores."""
