import torch


def call_seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)
