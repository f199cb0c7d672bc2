"""The order of the data, and its validation split."""

from collections.abc import Iterable, Iterator

from shoestring.data.sampling.batches import shuffled
from shoestring.data.scan import holdout_key


class Sampler:
    """Batches of indices without replacement, epoch after epoch. A step's batch follows from its number alone."""

    def __init__(self, size: int, batch: int, *, seed: int = 0) -> None:
        if min(size, batch) < 1:
            raise ValueError("size and batch must be 1 or more")
        self._size = size
        self._batch = batch
        self._seed = seed

    def batch(self, step: int) -> list[int]:
        """Steps count from 1."""
        places = (divmod(position, self._size) for position in range((step - 1) * self._batch, step * self._batch))
        return [shuffled(index, self._size, self._seed, epoch, 0)[0] for epoch, index in places]

    def batches(self, after: int, last: int) -> Iterator[list[int]]:
        """Those of the steps after one and up to another; it can be a DataLoader's `batch_sampler`."""
        return map(self.batch, range(after + 1, last + 1))


def split(keys: int | Iterable[object], share: float = 0.05) -> tuple[list[int], list[int]]:
    """Indices for training and for validation, from a count or from a key for each item.

    Items with equal keys fall on the same side, and adding items moves none that were there.
    """
    if not 0 < share < 1:
        raise ValueError("share must lie between 0 and 1")
    hashes = [holdout_key(str(key)) for key in (range(keys) if isinstance(keys, int) else keys)]
    if len(set(hashes)) < 2:
        raise ValueError("there must be two different keys to split")
    bound = min(max(share * 2**64, min(hashes) + 1), max(hashes))  # neither side is empty
    return [i for i, h in enumerate(hashes) if h >= bound], [i for i, h in enumerate(hashes) if h < bound]
