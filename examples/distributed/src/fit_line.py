"""Fits y = 3x + 1 with data-parallel training. Each rank sees other values of x."""

import argparse
import gc
from pathlib import Path

import torch
import torch.distributed as dist

# If PyTorch imports this itself, after the process group is made, it holds on to the group for good. Gloo's threads
# then outlive destroy_process_group(), and now and then abort Python as it exits.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = Path("outputs/checkpoint.pt")
SAVE_EVERY = 100


def save(model: torch.nn.Module, step: int) -> None:
    # Renaming replaces the last checkpoint only with a whole one.
    draft = CHECKPOINT.with_suffix(".draft")
    torch.save({"model": model.state_dict(), "step": step}, draft)
    draft.replace(CHECKPOINT)


def train(steps: int) -> None:
    rank = dist.get_rank()
    ranks = torch.tensor(rank)
    dist.all_reduce(ranks)
    print(f"Rank {rank} of {dist.get_world_size()}. The ranks add up to {ranks.item()}.")

    model, done = torch.nn.Linear(1, 1), 0
    if CHECKPOINT.exists():
        checkpoint = torch.load(CHECKPOINT)
        model.load_state_dict(checkpoint["model"])
        done = checkpoint["step"]
        print(f"Going on from step {done}.")
    shared = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(shared.parameters(), lr=0.1)
    # One point cannot fix a line, so this works only if the ranks' gradients meet.
    x = torch.tensor([[rank - 1.5]])
    for step in range(done + 1, steps + 1):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(shared(x), 3 * x + 1).backward()
        optimizer.step()
        if rank == 0 and step % SAVE_EVERY == 0:
            save(model, step)
    print(f"y = {model.weight.item():.2f}x + {model.bias.item():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    train(steps)
    # The model has to go first. If it is the last to hold the group, freeing it can deadlock.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
