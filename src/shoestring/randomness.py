"""All randomness is a function of the seed and of what it is for, never of the order of execution."""

import xxhash


def derive_seed(*labels: object) -> int:
    """63 well-mixed bits. Stored runs depend on these values, so they may never change."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, labels)).encode()) >> 1
