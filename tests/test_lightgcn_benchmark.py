import numpy as np
import pytest
import scipy.sparse as sp
import torch

lightgcn = pytest.importorskip("benchmarks.lightgcn", reason="needs the `benchmark` extra")


def test_recall_skips_training_items_and_users_without_targets():
    item_embeddings = -torch.arange(30.0)[:, None]  # every user ranks the items 0, 1, 2, ...
    embeddings = torch.cat([torch.ones(3, 1), item_embeddings])
    is_train = np.zeros((3, 30), bool)
    is_test = np.zeros((3, 30), bool)
    is_train[0, :2] = True
    is_test[0, [21, 22]] = True  # ranks 20 and 21
    is_test[2, 19] = True  # rank 20
    recall = lightgcn.compute_recall(embeddings, sp.csr_matrix(is_train), sp.csr_matrix(is_test))
    assert recall == pytest.approx((0.5 + 1) / 2)


def test_timeout_ends_training_within_an_epoch():
    train_matrix = sp.csr_matrix(np.ones((64, 64), bool))  # two batches
    ((epochs, _, _),) = lightgcn.train_lightgcn(train_matrix, torch.device("cpu"), 1e-9)
    assert epochs == 0.5
