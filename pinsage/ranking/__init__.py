"""From a trained model to lists: scores, top K, the run folder and new items."""
