"""A user's classes, which fixtures refer to by name."""

from torch import nn


class CustomDropPath(nn.Module):
    def __init__(self, drop_prob):
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x):
        if not self.training:
            return x
        mask = x.new_empty(len(x), *[1] * (x.dim() - 1)).bernoulli_(1 - self.drop_prob)
        return x * mask / (1 - self.drop_prob)


class CustomBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop_path = nn.Linear(8, 8), CustomDropPath(0.4)

    def forward(self, x):
        return x + self.drop_path(self.linear(x))
