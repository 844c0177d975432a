"""What the fork server imports: a worker on the CPU then finds the default model calibrated."""

import gc
from functools import cache

import torch

from pdrouter.worker.checkpoint import fetch
from pdrouter.worker.torch_runner import loading
from tests.support.processes import MODEL

loading.prepare = cache(loading.prepare)
loading.prepare(MODEL, fetch(MODEL), "auto", torch.device("cpu"))
gc.freeze()  # Or each fork's first collection would copy most of this process's memory.
