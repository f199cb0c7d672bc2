"""Matrix products: in floats, in block-scaled integers, and with ternary or sparse weights."""
