"""Holds 2 GiB of a GPU, and keeps it `busy` or `idle` until a file appears."""

import sys
import time
from pathlib import Path

import torch

mode, gate = sys.argv[1], Path(sys.argv[2])
held = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
matrix = torch.ones(8192, 8192, dtype=torch.half, device="cuda")
print(f"{torch.cuda.device_count()} visible: GPU-{torch.cuda.get_device_properties(0).uuid}", flush=True)
while not gate.exists():
    if mode == "busy":
        assert (matrix @ matrix)[0, 0].item() == 8192
    else:
        time.sleep(0.05)
