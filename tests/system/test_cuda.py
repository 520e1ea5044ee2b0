"""These tests run on a GPU if there is one. Otherwise the first test runs them on a fake one."""

import itertools
import shutil
import sys
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from helpers import (
    MINI_BATCH_CONFIG,
    ROOT,
    SMALL_CONFIG,
    call_script,
    get_error_message,
    interrupt_after,
    load_metrics,
    run_python,
)

import baselines
import evaluation
import inference
import train as training
from benchmarks.harness import create_untrained_trainer, format_flags
from companions import gcn, metapath2vec
from pinsage.data.dataset import load_dataset
from pinsage.ranking.evaluation_sets import EvaluationSet
from pinsage.system.transfer import list_tensors, to_device
from recommender import Recommender
from train import train

FAKE_CUDA = sys.modules.get("pretend_cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="runs on the fake GPU instead")
needs_real_gpu = pytest.mark.skipif(
    bool(FAKE_CUDA) or not torch.cuda.is_available(), reason="needs a real GPU"
)
SPARSE_CONFIG = MINI_BATCH_CONFIG | {"num_neighbors": 2}
DETERMINISTIC = {
    "id_dropout": 0.0,
    "query_dropout": 0.0,
    "layer_dropout": 0.0,
    "mixed_precision": False,
    "lr": 0.002,
}
STEP_CONFIGS = {
    "full batch": ("dataset_dir", SMALL_CONFIG),
    "sparse": ("dataset_dir", SPARSE_CONFIG),
    "latest": ("dataset_dir", SMALL_CONFIG | {"query": "latest"}),
    "best": ("dataset_dir", SMALL_CONFIG | {"preset": "best", "history_length": 8}),
    "paper": ("dataset_dir", SMALL_CONFIG | {"preset": "paper"}),
    "example": ("dataset_dir", MINI_BATCH_CONFIG | {"preset": "example"}),
    "softmax": ("dataset_dir", MINI_BATCH_CONFIG | {"loss": "softmax", "pooling": "max"}),
    "sessions": ("shop", SMALL_CONFIG),
    "sessions, sparse": ("shop", SPARSE_CONFIG),
    "baskets": ("baskets", SMALL_CONFIG),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests run in this process")
@pytest.mark.skipif(
    sys.platform != "linux" or bool(torch.version.cuda) or not shutil.which("g++"),
    reason="the fake GPU needs Linux, g++ and a CPU build of PyTorch",
)
def test_this_file_passes_on_the_fake_gpu(tmp_path):
    (tmp_path / "run.py").write_text("import pytest\nraise SystemExit(pytest.main())")
    options = (
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:xdist",
        "--basetemp",
        tmp_path / "inner",
    )
    output = run_python(
        ROOT / "tests/system/pretend_cuda.py", tmp_path / "run.py", __file__, *options
    )
    assert " passed" in output.splitlines()[-1]


@pytest.fixture(params=STEP_CONFIGS)
def create_trainer(request, monkeypatch):
    fixture, settings = STEP_CONFIGS[request.param]
    dataset = load_dataset(request.getfixturevalue(fixture))
    if settings is SPARSE_CONFIG:
        monkeypatch.setattr(training, "MIN_SPARSE_ITEMS", 100)

    def create(device, **changes):
        trainer = create_untrained_trainer(dataset, **settings | changes, device=device)
        is_sparse = any(getattr(module, "sparse", False) for module in trainer.model.modules())
        assert is_sparse == (settings is SPARSE_CONFIG)
        return trainer

    return create


def get_losses(trainer, num_steps):
    return torch.stack(list(trainer.run_steps(range(num_steps), planned_epochs=10))).tolist()


@needs_gpu
def test_gpu_losses_match_cpu_losses(create_trainer):
    expected = get_losses(create_trainer("cpu", **DETERMINISTIC, resample_every=3), 4)
    actual = get_losses(create_trainer("cuda:0", **DETERMINISTIC, resample_every=3), 4)
    assert actual == pytest.approx(expected, rel=2e-3)


@contextmanager
def forbid_synchronization(max_copies):
    """Only the fake GPU can count the copies to the device."""
    if FAKE_CUDA:
        initial_syncs = FAKE_CUDA.gpu.syncs
        initial_copies = FAKE_CUDA.gpu.copies
        yield
        assert FAKE_CUDA.gpu.syncs == initial_syncs
        assert 0 < FAKE_CUDA.gpu.copies - initial_copies <= max_copies
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_steps_have_fixed_shapes_and_never_wait_for_the_gpu(create_trainer):
    trainer = create_trainer("cuda:0")
    steps = trainer.run_steps(range(3))
    next(steps)
    with forbid_synchronization(max_copies=2):
        step_losses = list(itertools.islice(steps, 2))
    assert torch.stack(step_losses).isfinite().all()

    shapes = []
    for _, batch in trainer.loader.iterate(range(12)):
        arguments = trainer.collator.collate_train(to_device(batch, trainer.device))
        shapes.append(tuple(tensor.shape for tensor in list_tensors(arguments)))
    assert shapes[4:] == shapes[:-4]  # each of the four folds has its own shapes


@needs_gpu
@pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
@pytest.mark.parametrize(
    ("fixture", "settings"), [("dataset_dir", {"num_workers": 1}), ("shop", {"num_epochs": 1})]
)
def test_gpu_run_matches_cpu_quality_and_opens_on_either_device(
    request, fixture, settings, tmp_path
):
    directory = request.getfixturevalue(fixture)
    cpu_run = train(directory, tmp_path / "cpu", **SMALL_CONFIG | settings)
    gpu_run = train(directory, tmp_path / "gpu", **SMALL_CONFIG | settings, device="cuda:0")
    hit_rate = load_metrics(gpu_run)["test"]["hit@10"]
    assert hit_rate == pytest.approx(load_metrics(cpu_run)["test"]["hit@10"], abs=0.07)

    model = Recommender.load(gpu_run)
    scorer = model.run.with_cutoff("test").build_scorer(model.network)
    cpu_metrics = evaluation.evaluate(scorer, EvaluationSet.from_log(model.run.log, "test"), 10)
    assert cpu_metrics["hit@10"] == pytest.approx(hit_rate, abs=0.01)
    gpu_scores = Recommender.load(gpu_run, device="cuda:0").recommend_all(3)["score"]
    pd.testing.assert_series_equal(gpu_scores, model.recommend_all(3)["score"], atol=1e-3)


@needs_gpu
def test_scripts_take_a_device(shop, tmp_path, capsys):
    settings = MINI_BATCH_CONFIG | {"preset": "example", "batches_per_epoch": 2, "num_epochs": 1}
    run_directory = train(shop, tmp_path / "run", **settings, device="cuda:0")
    call_script(inference, run_directory, tmp_path / "vectors.npy", "--device", "cuda:0")
    capsys.readouterr()
    call_script(evaluation, run_directory, "--device", "cuda:0")
    call_script(baselines, run_directory, "--device", "cuda:0")
    output = capsys.readouterr().out
    assert output.count(f"{load_metrics(run_directory)['test']['ndcg@10']:.4f}") >= 2


@needs_gpu
@pytest.mark.parametrize(
    "settings",
    [MINI_BATCH_CONFIG | {"train_on_all": True}, SMALL_CONFIG | {"blend": False}],
    ids=str,
)
def test_stopped_gpu_run_resumes(shop, tmp_path, settings):
    with interrupt_after(1):
        train(shop, tmp_path, **settings | {"batches_per_epoch": 2}, device="cuda:0")
    assert len(Recommender.load(train(shop, tmp_path, resume=True)).recommend(user=0)) == 10


@needs_gpu
def test_running_out_of_gpu_memory_gives_one_line(dataset_dir, tmp_path, monkeypatch):
    if FAKE_CUDA:
        monkeypatch.setattr(FAKE_CUDA.gpu, "cap", FAKE_CUDA.gpu.live + 10**6)
    else:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        message = get_error_message(
            training, dataset_dir, "--run-dir", tmp_path / "run", "--device", "cuda:0"
        )
    finally:
        if not FAKE_CUDA:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert "cuda:0 ran out of memory; lower --batch-size" in message
    assert not (tmp_path / "run").exists()


@needs_real_gpu
def test_torchrun_trains_over_nccl(dataset_dir, tmp_path):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "gpu",
    )
    run_python(
        *launcher,
        "model.py",
        dataset_dir,
        "--run-dir",
        tmp_path,
        "--device",
        "cuda",
        *format_flags(SMALL_CONFIG),
    )
    first, second = load_metrics(tmp_path)["epochs"]
    assert second["loss"] < first["loss"]


@needs_gpu
def test_companions_train_on_the_gpu(dataset_dir, tmp_path):
    call_script(gcn, "--device", "cuda:0", "--num-epochs", 30, "--run-dir", tmp_path / "gcn")
    call_script(
        metapath2vec,
        dataset_dir,
        "--device",
        "cuda:0",
        "--num-walks",
        2,
        "--run-dir",
        tmp_path / "walks",
    )
    assert load_metrics(tmp_path / "gcn")["test_accuracy"] > 0.9
    assert load_metrics(tmp_path / "walks")["train_seconds"] > 0
