"""Times a LoRA training step: peft with no dropout, peft with dropout, and after `rk.convert`.

The model is four layers of SmolLM2-135M's shape in bfloat16, with float32 adapters of rank 16 on
every linear layer. Its weights are random, and it has no output head.
"""

import functools

import peft
import torch

import regkernels as rk

from . import cli, models, timing, training
from .measure import Row, write_results
from .step_targets import DROPOUT_RATE, check_ratio

MAX_TIME_RATIO, MAX_MEMORY_RATIO = 1.0, 0.65  # Relative to peft with no dropout.


def _build_task(size: models.TransformerSize, p: float, is_float32: bool) -> training.Task:
    torch.manual_seed(0)
    model = models.create_lora_model(size, p, ffn_width=1536, kv_head_count=3)
    model = model.float() if is_float32 else model
    tokens = models.create_tokens(size)
    return training.Task(model, lambda model: model(tokens).last_hidden_state.mean())


def measure_lora(
    device: str = "cpu", rounds: int = 21, autocast: bool = False, is_float32: bool = False
) -> Row:
    batch_size = 32 if device == "cuda" else 4
    size = models.TransformerSize(
        width=576, head_count=9, layer_count=4, vocab_size=1000, batch_size=batch_size, length=256
    )
    rates = {"none": 0.0, "baseline": DROPOUT_RATE, "rk": DROPOUT_RATE}
    with torch.device(device):
        tasks = {variant: _build_task(size, p, is_float32) for variant, p in rates.items()}
    rk.convert(tasks["rk"].model)
    steps = {name: training.create_training_step(task, autocast) for name, task in tasks.items()}
    # Weights are allocated whether or not autograd saves them, so they are not counted.
    weights = {weight.data_ptr() for task in tasks.values() for weight in task.model.parameters()}
    suffix = ", bf16 autocast" * autocast + ", float32" * is_float32
    return {
        "description": f"{batch_size}x{size.length} tokens{suffix}",
        "autocast": autocast,
        "us": training.time_steps(steps, device, rounds),
        "saved_bytes": {
            name: timing.measure_saved_bytes(step, weights) for name, step in steps.items()
        },
    }


def _run_adapter(layer: torch.nn.Module, x: torch.Tensor, backward: bool) -> None:
    with torch.autocast(x.device.type, torch.bfloat16):
        out = layer(x)
    if backward:
        out.backward(x.detach())


def print_host_times(device: str, rounds: int) -> None:
    """Compares one adapted layer with peft's, on an input so small that host time dominates."""
    config = peft.LoraConfig(r=4, lora_dropout=DROPOUT_RATE, target_modules=["0"])
    layers = {}
    for name in "peft", "rk":
        base = torch.nn.Sequential(torch.nn.Linear(16, 16, False, device, torch.bfloat16))
        layers[name] = peft.get_peft_model(base, config).base_model.model
    rk.convert(layers["rk"])
    x = torch.randn(1, 2, 16, device=device, dtype=torch.bfloat16, requires_grad=True)
    for backward in False, True:
        calls = {
            name: functools.partial(_run_adapter, layer, x, backward)
            for name, layer in layers.items()
        }
        us = training.time_steps(calls, device, rounds)
        description = f"forward{' and backward' * backward}: {us['rk']} us, peft {us['peft']} us"
        cli.print_target_results({description: us["rk"] <= us["peft"]})


def main() -> None:
    parser = cli.create_parser("lora", __doc__, rounds=21)
    parser.add_argument("--host-time", action="store_true", help="time one tiny adapter instead")
    parser.add_argument("--float32", action="store_true", help="for CPUs with no bfloat16 matmul")
    options = parser.parse_args()
    if options.host_time:
        print_host_times(options.device, options.rounds)
        return
    timing.keep_freed_memory()
    rows = [
        measure_lora(options.device, options.rounds, autocast, options.float32)
        for autocast in ((False,) if options.float32 else (False, True))
    ]
    write_results(options.json, options.device, rows)
    for row in rows:
        training.print_steps(row["description"], row["us"], row["saved_bytes"])
        cli.print_target_results(check_ratio("time", row["us"], MAX_TIME_RATIO))
        # The memory target assumes peft's float32 input copies, which only a 16-bit base makes.
        if not (row["autocast"] or options.float32):
            cli.print_target_results(check_ratio("memory", row["saved_bytes"], MAX_MEMORY_RATIO))


if __name__ == "__main__":
    main()
