"""The PinSAGE model: item features, graph layers, a query encoder and a loss.

`python model.py OUT` trains it, with the loop in train.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from layers import LinearProjector, SAGENet, create_embedding, embed_ids
from losses import batch_loss
from pinsage.data.protocol import SplitConfig
from pinsage.ranking.run import Run, load_embeddings, load_user_embeddings
from pinsage.ranking.scorers import EmbeddingScorer
from pinsage.system.console import InputError
from pinsage.system.storage import wrap_content_errors
from pinsage.system.upgrade import upgrade_weights
from pinsage.training.batches import Block, Negatives, Pairs, Positives
from pinsage.training.config import Config
from pinsage.training.item_inputs import ItemInputs
from pinsage.training.presets import PRESETS
from pinsage.training.query import QueryEncoder

if TYPE_CHECKING:
    from pinsage.system.dgl_import import dgl


class PinSAGEModel(nn.Module):
    """Embeds items from their features and neighborhoods, and computes the training losses.

    Args:
        full_graph: the user-item graph, whose item nodes hold their features.
        ntype: the items' node type.
        textsets: for each text feature, every item's text.
        hidden_dims: dimension of every embedding.
        n_layers: number of graph convolutions.
        config: all other hyperparameters. The default is those of DGL's example.
        item_inputs: the encoded features, if the caller has them. The graph is then not read.
        num_event_types: how many types of event a history can have.
        sparse: give the tables that grow with the catalog sparse gradients.
    """

    def __init__(
        self,
        full_graph: "dgl.DGLGraph | None",
        ntype: str,
        textsets: Mapping[str, Any] | None,
        hidden_dims: int,
        n_layers: int,
        *,
        config: Config | None = None,
        item_inputs: ItemInputs | None = None,
        num_event_types: int = 0,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        config = config or Config(preset="example", **PRESETS["example"])
        self.config = replace(config, hidden_dims=hidden_dims, num_layers=n_layers)
        item_inputs = item_inputs or ItemInputs.from_graph(full_graph, ntype, textsets)
        if not item_inputs.features and not config.id_vectors:
            raise InputError(
                "the items have no features, so the model needs --id-vectors or --degree-feature"
            )
        num_ids = item_inputs.num_items if config.id_vectors else 0

        self.proj = LinearProjector(
            features=item_inputs.features,
            hidden_dims=hidden_dims,
            num_ids=num_ids,
            scale=config.init_scale,
            sparse=sparse,
        )
        self.sage = SAGENet(
            hidden_dims,
            n_layers,
            layer_dims=config.layer_dims,
            pooling=config.pooling,
            dropout=config.layer_dropout,
            mlp=config.output == "mlp",
            layer_scale=config.layer_scale,
            xavier=config.init_scale == 0,
        )
        self.query = QueryEncoder(
            config.query_encoder,
            hidden_dims,
            config.window_length,
            dropout=config.query_dropout,
            context=config.query == "history",
            num_event_types=num_event_types,
        )
        self.item_bias = create_embedding(num_ids + 1, 1, 0.0, sparse) if num_ids else None

    def forward(
        self, positives: Positives, negatives: Negatives, blocks: Sequence[Block]
    ) -> Tensor:
        """Return the loss of each training pair. The arguments come from `collate_train`."""
        if self.training and self.config.id_dropout:
            blocks = apply_id_dropout(blocks, self.config.id_dropout)
        item_embeddings = self.get_repr(blocks)  # (items in the batch, hidden)
        queries = self.query(item_embeddings, positives.window, positives.query_ends)  # (Q, hidden)
        biases = self.get_biases(blocks[0].ids[: len(item_embeddings)])
        pairs = Pairs(positives, negatives)
        return batch_loss(
            queries, item_embeddings, biases, pairs, self.config.loss, self.config.margin, "none"
        )

    def get_repr(self, blocks: Sequence[Block]) -> Tensor:
        """Return the `(destinations, hidden)` embeddings of the last block's destination items."""
        h_item = self.proj(blocks[0].ids, blocks[0].features)  # (sources, hidden)
        return self.sage(h_item, blocks)

    def get_biases(self, ids: Tensor) -> Tensor:
        """Return the score biases of the items `ids`. Without ID embeddings they are zero."""
        if self.item_bias is None:
            return torch.zeros(len(ids), device=ids.device)
        return embed_ids(self.item_bias, ids)[:, 0]

    def get_hidden_matrices(self) -> list[Tensor]:
        """Return the matrices that map one hidden vector to another, which `--muon` updates."""
        modules = [*self.sage.modules(), *self.query.modules()]
        return [module.weight for module in modules if isinstance(module, nn.Linear)]

    @torch.no_grad()
    def build_scorer(self, item_embeddings: Tensor, question: SplitConfig) -> EmbeddingScorer:
        """Return the scorer that ranks all of `item_embeddings` for a history."""
        biases = self.get_biases(torch.arange(len(item_embeddings), device=item_embeddings.device))
        return EmbeddingScorer(
            self.query, item_embeddings, biases, question, self.config.query == "latest"
        )


def apply_id_dropout(blocks: Sequence[Block], probability: float) -> list[Block]:
    """Hide the ID of each item with `probability`, and the neighbors of half of those items.

    That is all that a new item lacks, so the model learns to embed one.
    """
    ids = blocks[0].ids
    uniform_noise = torch.rand(len(ids), device=ids.device)
    keeps_neighbors = uniform_noise > probability / 2
    blocks = [
        replace(block, weights=block.weights * keeps_neighbors[: block.num_destinations, None])
        for block in blocks
    ]
    blocks[0] = replace(blocks[0], ids=ids.where(uniform_noise > probability, -1))
    return blocks


def load_model(run: Run) -> PinSAGEModel:
    """Build a stored run's model, which needs no graph, in evaluation mode on the CPU."""
    # Initialization must not consume the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        model = PinSAGEModel(
            None,
            "item",
            None,
            run.config.hidden_dims,
            run.config.num_layers,
            config=run.config,
            item_inputs=ItemInputs(run.num_trained_items, run.features, run.inputs),
            num_event_types=len(run.log.event_types),
        )
    model.load_state_dict(upgrade_weights(run.weights, model.state_dict()), assign=True)
    return model.eval().requires_grad_(False)


def load_embedding_scorer(
    run_directory: Path, run: Run, device: torch.device | str = "cpu"
) -> EmbeddingScorer:
    """Return the scorer of a stored run's model and embeddings, on `device`."""
    item_embeddings = load_embeddings(run_directory / "item_embeddings.npy", run.log.num_items)
    with wrap_content_errors(run_directory / "weights.pt"):
        model = load_model(run)
    scorer = model.to(device).build_scorer(item_embeddings.to(device), run.log.question)
    return replace(scorer, user_embeddings=load_user_embeddings(run_directory, run.log.histories))


if __name__ == "__main__":
    from train import main

    main()
