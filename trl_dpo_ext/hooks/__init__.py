"""The parts of `DPOTrainer` besides the training step. With `trainer.py`, the only code that uses private hooks."""
