"""Operator registration, autograd, RNG keys and sharding."""
