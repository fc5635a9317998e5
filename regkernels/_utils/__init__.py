"""Argument checks, layouts, dtypes and the plan cache."""
