"""Train PinSAGE on a dataset directory, and write a run directory.

python model.py ./out [--device cuda:0]
torchrun --nproc-per-node 2 model.py ./out
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn
from tqdm import tqdm

from baselines import compare_with_baselines
from evaluation import build_popularity_scorer, evaluate, evaluate_nn, score_test, score_validation
from inference import MINI_BATCH_SIZE, embed_items
from layers import POOLINGS
from losses import LOSSES
from model import PinSAGEModel
from pinsage.data.dataset import Dataset, load_dataset, load_example_dataset
from pinsage.data.features import DEGREE
from pinsage.data.histories import Histories
from pinsage.data.items import build_item_frame
from pinsage.ranking.blend import Blend
from pinsage.ranking.content_similarity import build_content_neighbors, build_content_similarity
from pinsage.ranking.counts import Counts
from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.ranking.fitting import fit_blend
from pinsage.ranking.run import Run, save_run
from pinsage.ranking.scorers import EmbeddingScorer, Scorer
from pinsage.ranking.split_counts import CountsBefore, prepare_counts
from pinsage.system.capacity import require_memory
from pinsage.system.console import Arguments, InputError, Parser, handle_cli_errors, logger
from pinsage.system.distributed import DistributedContext, init_distributed
from pinsage.system.hardware import configure_malloc, find_device, has_bfloat16
from pinsage.system.transfer import to_device
from pinsage.training.checkpoint import Checkpoint
from pinsage.training.config import (
    Config,
    DatasetStatistics,
    add_flags,
    describe_sources,
    get_given_flags,
    get_variant,
    normalize_flags,
    resolve_config,
)
from pinsage.training.item_inputs import ItemInputs
from pinsage.training.memory import MEMORY_FLAGS, estimate_training_bytes
from pinsage.training.optimizer import Optimizer
from pinsage.training.pairs import StepPairs, assign_user_folds, create_pair_sampler
from pinsage.training.progress import (
    EpochCallback,
    describe_run,
    import_summary_writer,
    log_epoch,
    write_tensorboard,
)
from pinsage.training.query import ENCODERS
from pinsage.training.run_directory import find_unfinished_run, open_run_directory
from pinsage.training.schedule import get_learning_rate, plan_epochs
from pinsage.training.walks import build_bipartite_graph
from sampler import BatchLoader, ItemToItemBatchSampler, NeighborSampler, PinSAGECollator


@dataclass
class Trainer:
    """A model, and all that its training steps need. `create_trainer` builds one."""

    config: Config
    model: PinSAGEModel
    ddp_model: nn.Module  # the model, wrapped in DistributedDataParallel under torchrun
    loader: BatchLoader
    collator: PinSAGECollator
    optimizer: Optimizer
    device: torch.device
    run: Run  # the items' features and the log; `get_run` adds the current state

    def train_step(self, batch: list, lr: float) -> Tensor:
        """Update the model on one batch of pairs, and return their mean loss."""
        positives, negatives, blocks = self.collator.collate_train(batch)
        use_bfloat16 = self.config.mixed_precision and has_bfloat16(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, use_bfloat16):
            loss = self.ddp_model(positives, negatives, blocks).mean()
        loss.backward()
        self.optimizer.step(lr)
        return loss.detach()

    def run_steps(self, steps: range, planned_epochs: int = 0) -> Iterator[Tensor]:
        """The training loop. Each loss stays on the device, so no step waits for a GPU."""
        self.model.train()
        for step, batch in self.loader.iterate(steps):
            lr = get_learning_rate(self.config, step, planned_epochs or self.config.num_epochs)
            yield self.train_step(to_device(batch, self.device), lr)
        self.model.eval()

    def get_run(self) -> Run:
        """Return the run with the model's current weights and neighborhoods."""
        neighborhoods = self.collator.sampler.neighborhoods.to("cpu")
        return replace(self.run, weights=self.model.state_dict(), neighborhoods=neighborhoods)

    @torch.no_grad()
    def build_scorer(self) -> EmbeddingScorer:
        """Embed all items with the current model, and return the scorer of those embeddings."""
        if self.config.uses_item_triples:
            batches = torch.arange(self.run.log.num_items).split(MINI_BATCH_SIZE)
            embeddings = torch.cat(
                [self.model.get_repr(self.collator.collate_test(items)) for items in batches]
            )
        else:
            embeddings = embed_items(self.model, self.get_run())
        return self.model.build_scorer(embeddings, self.run.log.question)


NUM_VALIDATION_USERS = 3000  # ranked after each epoch; the final metrics are of all users
LOSS_CHECK_INTERVAL = 5000  # steps
MIN_SPARSE_ITEMS = 30_000  # from this catalog size on, mini-batches update only the rows in use
MAX_OVERLAPPED_EVENTS = 5_000_000  # a larger log lacks the memory to count beside a CPU's training
# The dicts whose keys are the values of a flag, by field of `Config`.
VARIANTS: dict[str, dict] = {"loss": LOSSES, "pooling": POOLINGS, "query_encoder": ENCODERS}


class EncodedItems(NamedTuple):
    inputs: ItemInputs
    content_similarity: sp.csr_matrix


def encode_items(dataset: Dataset) -> EncodedItems:
    """Encode the items' features, and find which items are alike by them."""
    columns = dataset.items.columns
    arrays = {column.name: dataset.items.values[column.name] for column in columns}
    inputs = ItemInputs.from_arrays(dataset.log.num_items, arrays)
    similarity = build_content_similarity(columns, inputs.features, inputs.values, inputs.num_items)
    return EncodedItems(inputs, similarity)


def create_trainer(
    dataset: Dataset,
    config: Config,
    device: torch.device,
    context: DistributedContext,
    items: EncodedItems | None = None,
) -> Trainer:
    """Build the samplers, an untrained model and its optimizer, for the training events."""
    log = dataset.log
    item_inputs, similarity = items or encode_items(dataset)
    if config.degree_feature:
        item_inputs = item_inputs.with_feature(DEGREE, np.log1p(log.count_degrees()))

    # Neighborhoods
    content_neighbors = None
    if config.lookalikes:
        content_neighbors = build_content_neighbors(
            similarity, log.count_degrees(), config.num_neighbors, config.num_random_walks
        )
    user_folds = assign_user_folds(log, config)
    g = build_bipartite_graph(log, config.walk_window, user_folds)
    num_folds = 0 if user_folds is None else user_folds.max() + 1
    sampler = NeighborSampler(
        g,
        "user",
        "item",
        *config.sampler_arguments,
        content_neighbors=content_neighbors,
        num_folds=num_folds,
    )
    full_batch = config.should_use_full_batch(log.num_items)
    collator = PinSAGECollator(
        sampler,
        g,
        "item",
        None,
        item_inputs=to_device(item_inputs, device),
        cut_leaks=config.cut_leaks,
        full_batch=full_batch,
    )

    # Pairs
    pairs: ItemToItemBatchSampler | StepPairs
    if config.uses_item_triples:
        pairs = ItemToItemBatchSampler(
            build_bipartite_graph(log), "user", "item", config.batch_size
        )
    else:
        pairs = StepPairs(
            create_pair_sampler(log, config, dataset.items.ids, user_folds),
            log,
            config,
            context.rank,
        )
    loader = BatchLoader(
        pairs,
        sampler,
        device,
        seed=config.seed,
        rank=context.rank,
        resample_every=config.resample_every,
        num_workers=config.num_workers,
    )

    # Model
    torch.manual_seed(config.seed)
    uses_nccl = context.distributed and device.type == "cuda"  # which cannot sum sparse gradients
    sparse = log.num_items >= MIN_SPARSE_ITEMS and not full_batch and not uses_nccl
    model = PinSAGEModel(
        g,
        "item",
        None,
        config.hidden_dims,
        config.num_layers,
        config=config,
        item_inputs=item_inputs,
        num_event_types=len(log.event_types),
        sparse=sparse,
    )
    if model.query.context is not None:
        model.query.context.fit(log.train)
    model.to(device).eval()
    muon_matrices = model.get_hidden_matrices() if config.muon else ()
    optimizer = Optimizer(model, config.weight_decay, muon_matrices, config.momentum)
    run = Run(
        config,
        {},
        log.num_items,
        dataset.items.columns,
        item_inputs.features,
        item_inputs.values,
        sampler.neighborhoods,
        log,
    )
    return Trainer(config, model, context.wrap_ddp(model), loader, collator, optimizer, device, run)


@dataclass(frozen=True)
class Job:
    """What the stages of one run share."""

    dataset_directory: Path
    run_directory: Path
    dataset: Dataset
    items: EncodedItems
    config: Config
    device: torch.device
    context: DistributedContext
    checkpoint: Checkpoint
    on_epoch_end: EpochCallback | None

    @cached_property
    def example_dataset(self) -> dict[str, Any]:
        """The dataset in the form that the DGL example's `evaluate_nn` takes."""
        return load_example_dataset(self.dataset_directory)


class TrainedModel(NamedTuple):
    """A model at its best epoch, without the state that only training needs."""

    run: Run
    network: EmbeddingScorer


def train_epoch(
    trainer: Trainer, epoch: int, planned_epochs: int, context: DistributedContext
) -> dict[str, Any]:
    """Run the steps of `epoch`, which counts from 1, and return its entry of `metrics.json`."""
    start_time = time.perf_counter()
    num_steps = trainer.config.batches_per_epoch
    steps = range((epoch - 1) * num_steps, epoch * num_steps)
    losses = trainer.run_steps(steps, planned_epochs)
    disable = None if context.is_main_process else True  # None hides the bar unless on a terminal
    total_loss = torch.zeros((), device=trainer.device)
    progress_bar = tqdm(losses, f"epoch {epoch}", num_steps, leave=False, disable=disable)
    for count, loss in enumerate(progress_bar, 1):
        total_loss += loss
        should_check = count % LOSS_CHECK_INTERVAL == 0
        if should_check and not math.isfinite(context.all_reduce_mean(total_loss)):
            break
    mean_loss = context.all_reduce_mean(total_loss) / num_steps
    weight_norm = sum(parameter.detach().norm() for parameter in trainer.model.parameters())
    if not math.isfinite(mean_loss + weight_norm):
        state = (
            f"the checkpoint of epoch {epoch - 1} is kept" if epoch > 1 else "no epoch had ended"
        )
        raise InputError(
            f"the loss became NaN or infinite in epoch {epoch}, and {state}; try a lower --lr"
        )
    return {
        "epoch": epoch,
        "steps": steps.stop,
        "loss": mean_loss,
        "seconds": time.perf_counter() - start_time,
    }


def validate(job: Job, trainer: Trainer, evaluation_set: EvaluationSet) -> dict[str, float]:
    """Return the current model's validation metrics, on top of any prior that it trains with."""
    network = trainer.build_scorer()
    pairs = trainer.loader.pairs
    scorer: Scorer = network
    if isinstance(pairs, StepPairs) and pairs.popularity is not None:
        scorer = Blend.with_popularity_prior(network, pairs.popularity)
    metrics = evaluate(scorer, evaluation_set, job.config.cutoffs)
    if job.config.uses_item_triples and job.config.query_encoder == "mean":  # as in the example
        k = job.config.k
        metrics[f"hit@{k}"] = evaluate_nn(
            job.example_dataset, network.item_embeddings, k, MINI_BATCH_SIZE, biases=network.biases
        )
    return metrics


def fit_model(job: Job, dataset: Dataset) -> TrainedModel:
    """Train and validate epoch by epoch, and return the model at its best epoch."""
    config = job.config
    context = job.context
    checkpoint = job.checkpoint
    trainer = create_trainer(dataset, config, job.device, context, job.items)
    evaluation_set = EvaluationSet.from_log(dataset.log, "val")
    if not config.uses_item_triples:  # the example validates on all users
        evaluation_set = evaluation_set.sample(NUM_VALIDATION_USERS)
    popularity_metrics = evaluate(
        build_popularity_scorer(dataset.log, job.device), evaluation_set, config.k
    )
    if checkpoint.epochs:
        checkpoint.restore(trainer.model, trainer.optimizer)
        context.log_on_main_process(f"resuming after epoch {len(checkpoint.epochs)}")

    while True:
        epoch = len(checkpoint.epochs) + 1
        planned_epochs = plan_epochs(
            config.num_epochs, config.max_epochs, checkpoint.validation_scores[: epoch - 1]
        )
        if epoch > (checkpoint.refit_epoch_count or planned_epochs):
            break
        if 0 < config.patience < epoch - checkpoint.best_epoch:
            context.log_on_main_process(
                f"stopping early: no better validation since epoch {checkpoint.best_epoch}"
            )
            break
        metrics = train_epoch(trainer, epoch, planned_epochs, context)
        score = None
        if len(evaluation_set):
            validation = validate(job, trainer, evaluation_set) if context.is_main_process else {}
            metrics["val"] = context.broadcast_object(validation)
            score = metrics["val"][f"ndcg@{config.k}"]
        checkpoint.record_epoch(
            metrics, score, trainer.model, trainer.collator.sampler.neighborhoods, trainer.optimizer
        )
        should_stop = context.is_main_process and report_epoch(
            job, metrics, planned_epochs, popularity_metrics
        )
        if context.broadcast_object(should_stop):
            break
    neighborhoods = checkpoint.load_best_model(trainer.model)
    trainer.collator.sampler.neighborhoods = neighborhoods.to(job.device)
    return TrainedModel(trainer.get_run(), trainer.build_scorer())


def report_epoch(
    job: Job, metrics: dict[str, Any], planned_epochs: int, popularity_metrics: dict[str, float]
) -> bool:
    """Log the epoch and save the checkpoint. Returns whether the callback asks to stop."""
    log_epoch(metrics, planned_epochs, popularity_metrics, job.config)
    job.checkpoint.save()
    if job.checkpoint.refit_epoch_count:
        return False
    if job.config.tensorboard:
        write_tensorboard(job.run_directory / "tensorboard", metrics)
    if job.on_epoch_end is None:
        return False
    job.checkpoint.wait_until_saved()  # the callback may read or copy the run directory
    return bool(job.on_epoch_end(metrics))


def select_model(job: Job) -> TrainedModel:
    """Stage 1: train on the training events, and keep the epoch that validates best."""
    trained = fit_model(job, job.dataset)
    job.context.log_on_main_process(f"epoch {job.checkpoint.best_epoch} is kept")
    return trained


def fit_ensemble(
    job: Job, trained: TrainedModel, get_counts: CountsBefore
) -> tuple[dict, dict[str, Any]]:
    """Stage 2: fit the blend's weights on validation, and return them with the metrics there."""
    run, network = trained
    if job.config.blend:
        run = replace(run, blend=fit_blend(network, get_counts("val"), run.log))
    if job.config.train_on_all:
        return run.blend, {}
    metrics = score_validation(run, network, get_counts, job.config.cutoffs)
    return run.blend, metrics | {"epochs": job.checkpoint.epochs}


def refit_model(job: Job) -> TrainedModel:
    """Stage 3: train on the later events too, for the number of epochs that validated best."""
    log = job.dataset.log
    if job.config.train_on_all:
        log = log.with_all_as_training()
        events = "validation and test"
    else:
        log = log.with_validation_as_training()
        events = "validation"
    if job.checkpoint.refit_epoch_count:
        job.context.log_on_main_process(f"training again, with the {events} events")
    return fit_model(job, replace(job.dataset, log=log))


def evaluate_model(job: Job, trained: TrainedModel, get_counts: CountsBefore) -> dict[str, Any]:
    """Stage 4: return the test metrics of the model and of the best baseline."""
    run, network = trained
    config = job.config
    metrics = score_test(run, network, get_counts, config.cutoffs)
    return metrics | compare_with_baselines(
        run.log, get_counts, metrics, config.query, config.cutoffs, job.device
    )


def save_model(job: Job, trained: TrainedModel, metrics: dict[str, Any]) -> None:
    """Stage 5: write the run, with the item-item statistics of all the events."""
    run, network = trained
    if job.config.blend:
        counts = run.build_counts(run.log.histories, job.items.content_similarity, job.device)
        run = replace(run, counts=counts)
    items = build_item_frame(job.dataset.items)
    save_run(job.run_directory, run, network, job.dataset.users.ids, items, metrics)
    job.checkpoint.path.unlink()


def start_counting(job: Job, splits: list[str]) -> CountsBefore:
    """Return a function that gives the statistics of the events known at each of `splits`.

    Beside a GPU the processor is idle, so they are counted there while the model trains. Without
    one, those of validation are counted beside the random walks, which leave all but one core idle.
    """
    log = job.dataset.log

    def count(histories: Histories) -> Counts:
        return Counts.of(histories, log.num_items, log.question, job.items.content_similarity)

    background_splits = set(splits if job.context.is_main_process else ())
    if job.device.type == "cpu":
        is_small = len(log.histories.items) <= MAX_OVERLAPPED_EVENTS
        background_splits &= {"val"} if is_small else set()
    return prepare_counts(log, count, background_splits)


def run_training(job: Job) -> None:
    """Run the stages in order. A resumed run skips those that its checkpoint has finished."""
    config = job.config
    checkpoint = job.checkpoint
    needs_validation = config.blend or not config.train_on_all
    needs_refit = config.train_on_all or job.dataset.log.question.split_timestamps is not None
    needs_test = not config.train_on_all and not config.skip_test
    uses_counts = {"val": config.blend or needs_test, "test": needs_test}
    get_counts = start_counting(job, [split for split in uses_counts if uses_counts[split]])

    if needs_validation and not checkpoint.refit_epoch_count:
        trained = select_model(job)
        if job.context.is_main_process:
            checkpoint.blend, checkpoint.validation_metrics = fit_ensemble(job, trained, get_counts)
        if needs_refit:
            checkpoint.start_refit()
    if needs_refit:
        trained = refit_model(job)
    if not job.context.is_main_process:
        return

    log = trained.run.log if config.train_on_all else job.dataset.log
    trained = trained._replace(run=replace(trained.run, log=log, blend=checkpoint.blend))
    metrics = evaluate_model(job, trained, get_counts) if needs_test else {}
    del get_counts  # frees those statistics before the run's own are built
    save_model(job, trained, metrics | {"query": config.query} | checkpoint.summarize())
    logger.info("wrote %s", job.run_directory)
    if "verdict" in metrics:
        logger.info(metrics["verdict"])


def train(
    prepared: Path | str,
    run_dir: Path | str | None = None,
    resume: bool = False,
    *,
    on_epoch_end: EpochCallback | None = None,
    **flags: Any,
) -> Path:
    """Train a model, and return its run directory.

    Args:
        prepared: the dataset directory.
        run_dir: where to write the run. The default is a new directory in `prepared / "runs"`.
        resume: continue `run_dir`, or the latest unfinished run.
        on_epoch_end: called with each epoch's metrics. A true result stops training after it.
        flags: fields of `Config`.
    """
    dataset_directory = Path(prepared)
    if dataset_directory.name == "data.pkl":
        dataset_directory = dataset_directory.parent
    run_directory = Path(run_dir) if run_dir else None
    flags = normalize_flags(flags)
    config = resolve_config(flags, DatasetStatistics())  # checks the flags before any work
    if resume:
        run_directory, config = find_unfinished_run(run_directory, dataset_directory, flags)
    for name, variants in VARIANTS.items():
        get_variant(variants, getattr(config, name), name)
    if config.tensorboard:
        import_summary_writer()
    device = find_device(config.device)

    with init_distributed(device) as context:
        dataset = load_dataset(dataset_directory)
        sources = []
        if not resume:
            statistics = DatasetStatistics.from_log(dataset.log)
            config = resolve_config(flags, statistics)
            sources = describe_sources(flags, statistics)
        required_bytes = estimate_training_bytes(config, dataset.log.num_items)
        require_memory(required_bytes, "this model", f"lower {MEMORY_FLAGS}")
        with open_run_directory(
            run_directory, dataset_directory, config, context, resume
        ) as run_directory:
            description = describe_run(config, device, dataset.log.num_items, run_directory)
            for line in [description, *sources]:
                context.log_on_main_process(line)
            checkpoint = Checkpoint.load(run_directory, dataset)
            items = encode_items(dataset)
            job = Job(
                dataset_directory,
                run_directory,
                dataset,
                items,
                config,
                device,
                context,
                checkpoint,
                on_epoch_end,
            )
            try:
                run_training(job)
            except torch.OutOfMemoryError:
                raise InputError(
                    f"{device} ran out of memory; lower {MEMORY_FLAGS}, or use --device cpu"
                ) from None
            finally:
                checkpoint.wait_until_saved()
    return run_directory


@handle_cli_errors
def main(argv: Arguments) -> None:
    parser = Parser(__doc__)
    parser.add_argument("dataset_path", type=Path, help="the dataset directory")
    parser.add_argument(
        "--run-dir", type=Path, help="default: a new numbered directory in the dataset's runs/"
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue --run-dir, or the latest unfinished run"
    )
    add_flags(parser, VARIANTS)
    args = parser.parse_args(argv)
    configure_malloc()
    train(args.dataset_path, args.run_dir, args.resume, **get_given_flags(args))


if __name__ == "__main__":
    main()
