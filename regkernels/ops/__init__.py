"""One module per op family, with its argument records, validation, backward pass and public API."""
