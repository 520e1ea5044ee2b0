"""Settings, walks, negatives, the history query, the optimiser and checkpoints."""
