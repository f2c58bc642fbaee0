"""Two workers over gloo. The second is slow in the way that the argument names."""

import sys
import time

import torch
from torch.utils.data import DataLoader
from torch_jobs import Rows, network, stepper

torch.distributed.init_process_group("gloo")
fault = sys.argv[1] if torch.distributed.get_rank() == 1 else None
model = torch.nn.Sequential(network(0.05 if fault == "compute" else 0.01), torch.nn.BatchNorm1d(1))
step = stepper(torch.nn.parallel.DistributedDataParallel(model))
for x, y in DataLoader(Rows(160, 0.01 if fault == "input" else 0), 4):
    step(x, y)
    time.sleep(0.04 if fault == "host" else 0)
    torch.distributed.barrier()
torch.distributed.destroy_process_group()
