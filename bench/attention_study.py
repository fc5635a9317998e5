"""Trains a small character model with each attention dropout mask, over several seeds.

Attention dropout is the only regularizer. The text is Python's own help topics, of which the
training part is small enough to overfit. On the CPU, the reference applies the factor mask.
"""

import concurrent.futures
import itertools
import multiprocessing
import os
import statistics
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import regkernels as rk
from regkernels.ops.attention_gpu import GpuAttentionArgs

from . import cli, measure

MASKS = "none", "philox", "factors"
RATE, LENGTH, WIDTH, HEAD_COUNT, BATCH_SIZE = 0.3, 48, 64, 4, 16
TRAIN_SIZE, VALIDATION_SIZE = 12_000, 200 * (LENGTH + 1)


class Block(nn.Module):
    def __init__(self, mask: str) -> None:
        super().__init__()
        self.mask = mask
        self.projection = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        packed = self.projection(x).unflatten(-1, (3, HEAD_COUNT, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        p = RATE if self.training and self.mask != "none" else 0.0
        dropout_key = rk.new_key(device=x.device) if self.mask == "philox" else None
        if p and self.mask == "factors" and x.is_cpu:
            heads = GpuAttentionArgs(
                query, key, value, None, None, p, rk.new_key(), True, "upper_left", None
            ).compute_reference()
        else:
            heads = rk.scaled_dot_product_attention(
                query, key, value, None, p, True, dropout_key=dropout_key
            )
        x = x + self.output(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def train_model(mask: str, seed: int, step_count: int, device: str) -> measure.Row:
    """Returns the final losses in eval mode, in nats for each character."""
    paragraphs = dict.fromkeys("".join(topics[name] for name in sorted(topics)).split("\n\n"))
    text = torch.tensor(list("\n\n".join(paragraphs).encode()), device=device)
    training, validation = text[:TRAIN_SIZE], text[TRAIN_SIZE:][:VALIDATION_SIZE]
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    with torch.device(device):
        embedding, positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        model = nn.Sequential(*(Block(mask) for _ in range(2)), nn.Linear(WIDTH, 256))
        batch_starts = torch.randint(TRAIN_SIZE - LENGTH, (step_count, BATCH_SIZE, 1))
        offsets = torch.arange(LENGTH + 1)
    optimizer = torch.optim.AdamW([embedding.weight, positions, *model.parameters()], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=step_count)

    def compute_loss(rows: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(embedding(rows[:, :-1]) + positions)
            return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    with rk.use_backend("triton" if device == "cuda" else "cpu"):
        for starts in batch_starts:
            compute_loss(training[starts + offsets]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    model.eval()
    losses = {
        name: round(compute_loss(part[:VALIDATION_SIZE].view(-1, LENGTH + 1)).item(), 4)
        for name, part in (("train", training), ("validation", validation))
    }
    return {"mask": mask, "seed": seed, **losses}


def main() -> None:
    parser = cli.create_parser("attention_study", __doc__, rounds=5)
    parser.add_argument("--steps", type=int, default=1000, help="training steps for each seed")
    options = parser.parse_args()
    runs = list(itertools.product(MASKS, range(options.rounds), [options.steps], [options.device]))
    context, worker_count = multiprocessing.get_context("spawn"), min(os.cpu_count() or 1, 15)
    with concurrent.futures.ProcessPoolExecutor(worker_count, context) as pool:
        rows = list(pool.map(train_model, *zip(*runs, strict=True)))
    measure.write_results(options.json, options.device, rows, steps=options.steps)
    for mask, part in itertools.product(MASKS, ("train", "validation")):
        losses = [row[part] for row in rows if row["mask"] == mask]
        print(f"{mask:8}{part:11}{statistics.mean(losses):.4f} +- {statistics.pstdev(losses):.4f}")


if __name__ == "__main__":
    main()
