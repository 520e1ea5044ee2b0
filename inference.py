"""Embed every item of a run, and write the embeddings to a file.

    python inference.py RUN vectors.npy [--device cuda:0] [--scheduler ADDRESS]

`PinSAGEModel.get_repr` defines an item's embedding. On a large catalog its mini-batches would
compute a popular item again for each item that it neighbors. Layer-wise inference (the paper's
MapReduce, section 3.4) instead runs one layer at a time over all items. It is used only where it
reproduces `get_repr` on a sample of the items, so a changed model is always embedded correctly.
"""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from model import PinSAGEModel, load_model
from pinsage.ranking.cold_start import impute_cold_embeddings
from pinsage.ranking.content_similarity import build_content_neighbors, build_content_similarity
from pinsage.ranking.run import Run, load_run
from pinsage.system.cluster import add_scheduler_flag, connect_to_cluster
from pinsage.system.console import Arguments, Parser, handle_cli_errors, logger
from pinsage.system.hardware import find_device
from pinsage.system.storage import write_atomically
from pinsage.system.transfer import to_device
from pinsage.training.batches import Block
from pinsage.training.blocks import attach_inputs, build_block, build_blocks
from pinsage.training.run_directory import reject_run_file

MAX_FULL_BATCH_FLOATS = 1 << 25  # items × neighbors × hidden that one call to `get_repr` may read
CHUNK_SIZE = 16_384  # items in a layer-wise chunk
CHUNKS_PER_TASK = 8
MINI_BATCH_SIZE = 1024
SAMPLE_SIZE = 64  # items on which layer-wise inference must match `get_repr`


def get_device(model: PinSAGEModel) -> torch.device:
    return next(model.parameters()).device


@torch.no_grad()
def embed_items(model: PinSAGEModel, run: Run) -> Tensor:
    """Return the `(items, hidden)` embeddings of all the run's items, on the model's device."""
    num_items = run.log.num_items
    if run.neighborhoods.weights.numel() * run.config.hidden_dims <= MAX_FULL_BATCH_FLOATS:
        blocks = attach_inputs(
            [run.neighborhoods] * run.config.num_layers, torch.arange(num_items), run.inputs
        )
        embeddings = model.get_repr(to_device(blocks, get_device(model)))
    else:
        embeddings = embed_checked(model, run, functools.partial(embed_layerwise, model, run))
    return impute_cold_embeddings(run, embeddings, run.num_trained_items)


def embed_mini_batches(model: PinSAGEModel, run: Run, items: Tensor) -> Tensor:
    """Embed the distinct `items` through `get_repr`, a mini-batch at a time."""
    embeddings = []
    for seeds in items.split(MINI_BATCH_SIZE):
        sources, blocks = build_blocks(run.neighborhoods, seeds, run.config.num_layers)
        blocks = attach_inputs(blocks, sources, [values[sources] for values in run.inputs])
        embeddings.append(model.get_repr(to_device(blocks, get_device(model))))
    return torch.cat(embeddings)


def embed_checked(model: PinSAGEModel, run: Run, embed_by_layer: Callable[[], Tensor]) -> Tensor:
    """Return the result of `embed_by_layer` if it matches `get_repr`, and else that of `get_repr`."""
    num_items = run.log.num_items
    sample = torch.linspace(0, num_items - 1, SAMPLE_SIZE).long().unique()
    expected = embed_mini_batches(model, run, sample).cpu()
    try:
        embeddings = embed_by_layer()
        torch.testing.assert_close(embeddings[sample].cpu(), expected, rtol=1e-3, atol=1e-4)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        logger.info(
            "embedding by mini-batches, since layer-wise inference differs from get_repr: %s", cause
        )
        return embed_mini_batches(model, run, torch.arange(num_items))
    return embeddings


@torch.no_grad()
def embed_chunk(model: PinSAGEModel, run: Run, tables: list[Tensor], items: Tensor) -> Tensor:
    """Compute the rows `items` of the next table.

    Args:
        tables: the `(items, dims)` tables so far. The first is the projected features, each
            later one is a layer's output, and the one after the last layer is the embeddings.
    """
    device = get_device(model)
    if not tables:
        return model.proj(*to_device((items, [values[items] for values in run.inputs]), device))
    if len(tables) > run.config.num_layers:
        return model.sage.compute_output(tables[0][items].to(device), tables[-1][items].to(device))
    sources, block = build_block(run.neighborhoods, items)
    conv = model.sage.convs[len(tables) - 1]
    return conv(tables[-1][sources].to(device), block.to(device))


def embed_layerwise(model: PinSAGEModel, run: Run) -> Tensor:
    """Embed all items one layer at a time, in memory."""
    tables: list[Tensor] = []
    for _ in range(run.config.num_layers + 2):
        for items in torch.arange(run.log.num_items).split(CHUNK_SIZE):
            rows = embed_chunk(model, run, tables, items)
            if items[0] == 0:
                table = rows.new_empty(run.log.num_items, rows.shape[1])
            table[items[0] : items[-1] + 1] = rows
        if len(tables) > 1:
            tables[-1] = torch.empty(0)  # only the first table and the latest are read again
        tables.append(table)
    return tables[-1]


def _write_part(run_directory: Path, device: str, table_paths: list[Path], start: int) -> Path:
    """Write the next table's rows from `start` on to a new file. Repeating a task does no harm."""
    run = load_run(run_directory)
    model = load_model(run).to(device)
    *input_paths, output_path = table_paths
    tables = [torch.from_numpy(np.load(path, mmap_mode="c")) for path in input_paths]
    items = torch.arange(start, min(start + CHUNKS_PER_TASK * CHUNK_SIZE, run.log.num_items))
    with tempfile.NamedTemporaryFile(dir=output_path.parent, delete=False) as part:
        for chunk in items.split(CHUNK_SIZE):
            part.write(embed_chunk(model, run, tables, chunk).cpu().numpy().tobytes())
    return Path(part.name)


def _join_parts(part_paths: list[Path], path: Path, num_items: int) -> None:
    num_floats = sum(part_path.stat().st_size for part_path in part_paths) // 4
    shape = (num_items, num_floats // num_items)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        for part_path in part_paths:
            file.write(part_path.read_bytes())
            part_path.unlink()


def embed_layerwise_in_files(
    run_directory: Path, run: Run, directory: Path, device: str, client: Any
) -> Tensor:
    """As `embed_layerwise`, with the tables as files in `directory`, which a cluster must see too."""
    starts = range(0, run.log.num_items, CHUNKS_PER_TASK * CHUNK_SIZE)
    paths = [directory / f"{index}.npy" for index in range(run.config.num_layers + 2)]
    for index, path in enumerate(paths):
        task = functools.partial(_write_part, run_directory, device, paths[: index + 1])
        part_paths = client.gather(client.map(task, starts)) if client else map(task, starts)
        _join_parts(list(part_paths), path, run.log.num_items)
    return torch.from_numpy(np.load(paths[-1], mmap_mode="r+"))


@torch.no_grad()
def embed_to_file(run_directory: Path, path: Path, client: Any = None, device: str = "cpu") -> None:
    """Write the run's item embeddings to the `.npy` file `path`, on a Dask `client` if given."""
    run = load_run(run_directory)
    model = load_model(run).to(find_device(device))
    with (
        write_atomically(path) as temporary_path,
        tempfile.TemporaryDirectory(prefix=temporary_path.name, dir=path.parent) as directory,
        temporary_path.open("wb") as file,
    ):
        arguments = (run_directory.resolve(), run, Path(directory).resolve(), device, client)
        embeddings = embed_checked(
            model, run, functools.partial(embed_layerwise_in_files, *arguments)
        )
        np.save(file, impute_cold_embeddings(run, embeddings.cpu(), run.num_trained_items).numpy())
        del embeddings  # Windows cannot remove a file that is mapped


@torch.no_grad()
def embed_changed_items(
    run: Run, item_embeddings: Tensor, items: Tensor
) -> tuple[Run, Tensor, sp.csr_matrix]:
    """Embed `items`, which are new or have new features. All other embeddings stay as they are.

    Args:
        run: has the new `inputs` and `log`, and the old `neighborhoods`.
        item_embeddings: `(old items, hidden)`, on the CPU.
        items: distinct indices, among them all from `len(item_embeddings)` on.

    Returns the run with the new neighborhoods, all the embeddings, and the new content similarity.
    """
    num_items = run.log.num_items
    similarity = build_content_similarity(run.columns, run.features, run.inputs, num_items)
    # A trained item keeps the neighborhood that the model was validated with.
    cold_items = items[items >= run.num_trained_items].sort().values
    if len(cold_items):
        run = replace(run, neighborhoods=_sample_cold_neighbors(run, cold_items, similarity))
    embeddings = torch.cat(
        [
            item_embeddings,
            item_embeddings.new_zeros(num_items - len(item_embeddings), item_embeddings.shape[1]),
        ]
    )
    embeddings[items] = embed_mini_batches(load_model(run), run, items)
    imputed = impute_cold_embeddings(run, embeddings.clone(), run.num_trained_items)
    embeddings[items] = imputed[items]
    return run, embeddings, similarity


def _sample_cold_neighbors(run: Run, items: Tensor, similarity: sp.csr_matrix) -> Block:
    """Return the run's neighborhoods, with fresh rows for the ascending `items`."""
    from pinsage.training.walks import build_bipartite_graph  # only walks need DGL
    from sampler import NeighborSampler

    config = run.config
    content_neighbors = None
    if config.lookalikes:
        content_neighbors = build_content_neighbors(
            similarity, run.log.count_degrees(), config.num_neighbors, config.num_random_walks
        )
    g = build_bipartite_graph(run.log, config.walk_window)
    sampler = NeighborSampler(
        g, "user", "item", *config.sampler_arguments, content_neighbors=content_neighbors
    )
    columns = []
    for old, new in zip(
        run.neighborhoods, sampler.sample_neighbors(config.seed, items), strict=True
    ):
        column = torch.cat([old, old.new_zeros(run.log.num_items - len(old), old.shape[1])])
        column[items] = new
        columns.append(column)
    return Block(columns[0], columns[1])


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", type=Path, help="a run directory")
    parser.add_argument("output", type=Path, help="the .npy file to write, in node order")
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda:0")
    add_scheduler_flag(parser)
    args = parser.parse_args(argv)
    reject_run_file(args.output, "the output")
    with connect_to_cluster(args.scheduler) as client:
        embed_to_file(args.run, args.output, client, args.device)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    import inference  # so that a cluster's workers find the functions under their module's name

    inference.main()
