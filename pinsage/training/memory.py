"""A lower bound on the memory that training needs."""

from pinsage.training.config import Config

MEMORY_FLAGS = "--batch-size, --hidden-dims, --history-length, --num-negatives or --num-neighbors"


def estimate_training_bytes(config: Config, num_items: int) -> int:
    """Count the tables of the model, the optimizer and validation, and a step's largest tensors."""
    id_tables = 5 if config.id_vectors else 0
    layer_dims = config.layer_dims or config.hidden_dims
    floats_per_item = (id_tables + 1) * config.hidden_dims + config.num_layers * layer_dims
    bytes_per_item = 4 * floats_per_item + 24 * config.num_neighbors
    num_negatives = min(config.num_negatives, num_items) if config.negatives == "shared" else 1
    score_bytes = 2 * num_negatives // config.num_positives
    bytes_per_pair = score_bytes + 8 * config.hidden_dims * (3 + config.hard_negatives)
    layer_bytes = 48 * config.num_layers * layer_dims**2
    return num_items * bytes_per_item + config.batch_size * bytes_per_pair + layer_bytes
