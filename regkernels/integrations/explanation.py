"""The result of `explain`, and its formatting as a table."""

from typing import NamedTuple


class RandomCall(NamedTuple):
    """One call that generated random numbers.

    `where` is the module's name, and `what` the function's. `saved_bytes` is the memory that the
    call saves for backward, excluding its inputs. `ours` is whether it runs regkernels' kernels.
    """

    where: str
    what: str
    rate: float | None
    elements: int
    saved_bytes: int
    ours: bool
    advice: str


_HEADINGS = "where", "what", "rate", "elements", "saves", "ours", "to do"
_ALIGNMENTS = "<<>>><<"


def _format_bytes(byte_count: int) -> str:
    for unit, unit_size in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if byte_count >= unit_size:
            return f"{byte_count / unit_size:.1f} {unit}"
    return f"{byte_count} B"


def _format_cells(call: RandomCall) -> tuple[str, ...]:
    return (
        call.where,
        call.what,
        "" if call.rate is None else f"{call.rate:.3g}",
        f"{call.elements:,}",
        _format_bytes(call.saved_bytes),
        "yes" if call.ours else "no",
        call.advice,
    )


class Explanation(NamedTuple):
    """The random `calls` in order, and the `saved_bytes` of the forward pass, excluding parameters.

    Each call has `where`, `what`, `rate`, `elements`, `saved_bytes`, `ours` and `advice`.
    """

    calls: list[RandomCall]
    saved_bytes: int

    def __repr__(self) -> str:
        kernel_call_count = sum(call.ours for call in self.calls)
        call_bytes = sum(call.saved_bytes for call in self.calls)
        return (
            f"Random calls: {len(self.calls)}, of which ours: {kernel_call_count}. They save"
            f" {_format_bytes(call_bytes)} of the {_format_bytes(self.saved_bytes)} saved for"
            " backward."
        )

    def __str__(self) -> str:
        rows = [_HEADINGS, *map(_format_cells, self.calls)] if self.calls else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{alignment}{width}}"
                for cell, alignment, width in zip(row, _ALIGNMENTS, widths, strict=True)
            ).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, repr(self)])
