"""Import DGL on a current PyTorch. Every other module imports `dgl` from here."""

import os
import sys
import types

# Without DGLBACKEND, DGL prints a notice and writes a configuration file to the home directory.
os.environ.setdefault("DGLBACKEND", "pytorch")
# GraphBolt's binaries are built for old torch releases and fail to load. Nothing here uses it.
sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))

import dgl  # noqa: E402

__all__ = ["dgl"]
