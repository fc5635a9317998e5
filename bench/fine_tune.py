"""Fine-tunes a pretrained MiniLM with and without `rk.enable()`, and compares the losses.

The task is to classify docstring lines by which of eight standard library modules contains them.
The model is downloaded from Hugging Face.
"""

import argparse
import importlib
import inspect
import random
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

import regkernels as rk

from .workloads.workload import import_lazily

transformers = import_lazily("transformers")

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = "argparse", "datetime", "decimal", "difflib", "ipaddress", "logging", "tarfile", "turtle"
STEP_COUNT, BATCH_SIZE, MAX_LENGTH, VALIDATION_SIZE = 60, 16, 20, 256


class Losses(NamedTuple):
    training: float  # The mean over the last third of the steps, with dropout.
    validation: float


def _get_docstring_lines(name: str) -> list[str]:
    module = importlib.import_module(name)
    values = [v for v in vars(module).values() if getattr(v, "__module__", None) == name]
    members = [m for v in values if inspect.isclass(v) for m in vars(v).values() if callable(m)]
    text = "\n".join(value.__doc__ or "" for value in (module, *values, *members))
    return sorted({line.strip() for line in text.splitlines() if len(line.split()) > 5})


def create_dataset() -> dict[str, Tensor]:
    pairs = [
        (line, label) for label, name in enumerate(MODULES) for line in _get_docstring_lines(name)
    ]
    random.Random(0).shuffle(pairs)
    lines, labels = zip(*pairs, strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    options = {"padding": "max_length", "truncation": True, "max_length": MAX_LENGTH}
    return {**tokenizer(lines, return_tensors="pt", **options), "labels": torch.tensor(labels)}


def fine_tune(data: dict[str, Tensor], seed: int) -> Losses:
    """`seed` determines the classifier's initial weights and the batches, in both variants."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(MODULES)
    ).train()
    model.get_input_embeddings().requires_grad_(False)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-4, fused=True), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEP_COUNT)
    for indices in torch.randint(VALIDATION_SIZE, len(data["labels"]), (STEP_COUNT, BATCH_SIZE)):
        loss = model(**{name: column[indices] for name, column in data.items()}).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        validation = model.eval()(
            **{name: column[:VALIDATION_SIZE] for name, column in data.items()}
        ).loss
    return Losses(statistics.mean(losses[-STEP_COUNT // 3 :]), validation.item())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fine_tune", description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    seeds, data = range(parser.parse_args().seeds), create_dataset()
    transformers.logging.set_verbosity_error()
    for label, set_implementation in ("PyTorch", rk.disable), ("regkernels", rk.enable):
        set_implementation()
        runs = [fine_tune(data, seed) for seed in seeds]
        for name, losses in zip(Losses._fields, zip(*runs, strict=True), strict=True):
            deviation = f" ± {statistics.stdev(losses):.3f}" if len(losses) > 1 else ""
            print(f"{label:11}{name:11}{statistics.mean(losses):.3f}{deviation}", flush=True)


if __name__ == "__main__":
    main()
