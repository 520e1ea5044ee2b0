"""Interactions, user histories, splits, item features and the dataset directory."""
