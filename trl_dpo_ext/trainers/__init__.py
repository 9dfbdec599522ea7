"""The trainer, and what connects it to TRL."""
