"""Draws answers from a model and has them judged, for new rows or to watch a run."""
