"""From a pack of token groups to log-probabilities."""
