"""Loss and bytes sent by two processes under DDP, with quantized gradients and without."""

import argparse
import os
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from examples.digits_task import network, split_digits, train
from torchq.distributed import QuantizedGradients, quantized_gradients_hook

RANKS, EPOCHS, BATCH = 2, 12, 32


def run(rank: int, folder: str, seed: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    images, _, labels, _ = split_digits()
    share = slice(rank, len(images) // RANKS * RANKS, RANKS)
    if rank == 0:
        print(
            f"{'epoch':<9}", *(f"{epoch + 1:>6}" for epoch in range(EPOCHS)), "  MB sent by a rank"
        )
    for qtype in (None, "int8", "int4", "int2"):
        torch.manual_seed(seed)
        model = DistributedDataParallel(network())
        if qtype:
            model.register_comm_hook(state := QuantizedGradients(qtype), quantized_gradients_hook)
        losses = torch.tensor(train(model, images[share], labels[share], EPOCHS, BATCH)) / RANKS
        dist.all_reduce(losses)
        # A ring all-reduce sends all but a rank's own piece, twice.
        steps = EPOCHS * len(labels[share].split(BATCH))
        plain = steps * sum(p.nbytes for p in model.parameters()) * 2 * (RANKS - 1) / RANKS
        sent = state.bytes_sent if qtype else plain
        if rank == 0:
            curve = (f"{loss:6.4f}" for loss in losses)
            print(f"{qtype or 'float32':<9}", *curve, f"  {sent / 1e6:.1f} ({sent / plain:.3f}x)")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (folder, options.seed), RANKS)


if __name__ == "__main__":
    main()
