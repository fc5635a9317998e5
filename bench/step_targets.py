"""Targets for the small training steps of `bench.steps` and `bench.lora`."""

from .measure import Row

DROPOUT_RATE = 0.1


def check_ratio(
    name: str, values: dict[str, float], max_ratio: float, reference: str = "none"
) -> dict[str, bool]:
    """Compares the "rk" variant's value with that of the variant `reference`."""
    ratio = values["rk"] / values[reference]
    return {f"{name}: rk / {reference} = {ratio:.3f}, target {max_ratio}": ratio <= max_ratio}


def check_targets(row: Row) -> dict[str, bool]:
    """Maps a description of each target and its measurement to whether the target is met."""
    if row["compiled"]:
        return check_ratio("time", row["us"], 1.0, "baseline")
    rk_count, count = row["rk_call_count"], row["call_count"]
    return {
        f"{rk_count} of {count} random calls use regkernels": rk_count == count,
        **check_ratio("time", row["us"], row["max_time_ratio"]),
        **check_ratio("saved memory", row["saved_bytes"], 1.0),
    }
