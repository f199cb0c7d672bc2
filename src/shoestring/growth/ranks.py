"""Factorizing a snapshot, and changing its factors, one matrix at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from shoestring.growth import factors
from shoestring.growth.factors import RANK_AXES, Triple
from shoestring.growth.snapshot import ASLEEP_MARK, Snapshot
from shoestring.models.stage import Model
from shoestring.nn.low_rank import Factored
from shoestring.optim.param_updater import ParamUpdater
from shoestring.planning.plan import Job
from shoestring.randomness import derive_seed
from shoestring.settings.growth.model_shape import Factors
from shoestring.store.tensor_files import Spec


def work_bytes(model: Model, *, factorizes: bool) -> int:
    """The most that one matrix takes here: its factors and moments in a few copies, or itself and its Gram matrix."""
    sizes = [(*each.matrix.spec.shape, *each.s.spec.shape) for each in model.factored]
    return max(
        (4 * max(12 * rank * (n + k), factorizes * (2 * n * k + 6 * min(n, k) ** 2)) for n, k, rank in sizes), default=0
    )


def factorize(snapshot: Snapshot, new: Job, check: Callable[[], None], *, transposed: bool = False) -> dict[str, float]:
    """Return each matrix's relative error. The factors start without optimizer state."""
    errors = {}
    for each in new.model.factored:
        check()
        w = snapshot.whole(each.matrix.spec.name)
        name = each.matrix.spec.name
        places = each.places() if each.sparse else None
        triple, values, errors[name] = factors.approximate(w.T if transposed else w, each.s.spec.shape[0], places)
        del w
        snapshot.tensors = {key: source for key, source in snapshot.tensors.items() if key.partition("@")[0] != name}
        for weight, tensor in zip((*each.triple, each.sparse), (*triple, values), strict=True):
            if weight and tensor is not None:
                snapshot.set(weight.spec, tensor)
    return errors


@dataclass(frozen=True)
class Directions:
    """Some of a matrix's directions, with their moments by the number of the factor and the name of the slot."""

    triple: Triple
    moments: dict[tuple[int, str], Tensor]

    def __len__(self) -> int:
        return len(self.triple.s_R)

    def take(self, chosen: Sequence[int]) -> "Directions":
        index = torch.tensor(chosen, dtype=torch.long)
        moments = {key: moment.index_select(RANK_AXES[key[0]], index) for key, moment in self.moments.items()}
        return Directions(self.triple.take(chosen), moments)

    def join(self, other: "Directions") -> "Directions":
        """Where the other has no moments, they are zero."""
        moments = {}
        for key, moment in self.moments.items():
            shape = [len(other) if axis == RANK_AXES[key[0]] else size for axis, size in enumerate(moment.shape)]
            moments[key] = torch.cat([moment, other.moments.get(key, torch.zeros(shape))], RANK_AXES[key[0]])
        return Directions(self.triple.join(other.triple), moments)

    def diagonalised(self) -> "Directions":
        triple, maps = factors.diagonalise(self.triple)
        moments = {
            (part, slot): factors.mapped(moment, RANK_AXES[part], maps[part], is_square="square" in slot)
            for (part, slot), moment in self.moments.items()
        }
        return Directions(triple, moments)

    def with_scales(self, s_R: Tensor) -> "Directions":
        return replace(self, triple=self.triple._replace(s_R=s_R))

    def without_superfluous(self) -> tuple["Directions", "Directions"]:
        mean, square = (self.moments.get((1, slot), torch.zeros(len(self))) for slot in ("mean", "square"))
        s_R, gone = factors.superfluous(self.triple, mean / (square.sqrt() + 1e-12))
        return self.with_scales(s_R).take([i for i in range(len(self)) if i not in gone]), self.take(gone)


@dataclass(frozen=True)
class Review:
    """What is to be done to every matrix."""

    target: Factors
    refactors: bool = False
    sleeps: bool = False
    flat_up_to: int = 0  # a matrix with a flat spectrum doubles its rank, up to this


@dataclass
class RankReport:
    ranks: dict[str, int] = field(default_factory=dict)
    slept: int = 0
    revived: int = 0
    made: int = 0
    dropped: int = 0


class _Matrix:
    def __init__(self, snapshot: Snapshot, each: Factored, job: Job) -> None:
        self._snapshot = snapshot
        self._param_updaters = [job.param_updaters[weight] for weight in each.triple]
        self._names = [weight.spec.name for weight in each.triple]

    def awake(self) -> Directions:
        moments = {
            (part, param_updater.slots[slot].name): rows(param_updater.spec.rows)
            for part, param_updater in enumerate(self._param_updaters)
            for slot, rows in self._snapshot.moments(param_updater)
            if len(param_updater.slots[slot].shape) > RANK_AXES[part]  # one number for each row of U is no direction's
        }
        return Directions(Triple(*map(self._snapshot.whole, self._names)), moments)

    def take_pruned(self, like: Directions) -> Directions:
        snapshot = self._snapshot
        if self._names[0] + ASLEEP_MARK not in snapshot.tensors:
            return like.take([])

        def take(name: str) -> Tensor:
            tensor = snapshot.whole(name + ASLEEP_MARK)
            del snapshot.tensors[name + ASLEEP_MARK]
            return tensor

        names = {key: f"{self._names[key[0]]}@{key[1]}" for key in like.moments}
        moments = {key: take(name) for key, name in names.items() if name + ASLEEP_MARK in snapshot.tensors}
        return like.take([]).join(Directions(Triple(*map(take, self._names)), moments))

    def store(self, awake: Directions, asleep: Directions, state_bits: int) -> None:
        for part, (old, values) in enumerate(zip(self._param_updaters, awake.triple, strict=True)):
            param_updater = ParamUpdater(old.rule, replace(old.spec, shape=tuple(values.shape)), state_bits)
            self._snapshot.set(param_updater.spec, values)
            for number, slot in enumerate(param_updater.slots):
                if (moment := awake.moments.get((part, slot.name))) is not None:
                    self._snapshot.set_moment(param_updater, number, lambda r, m=moment: m[r.start : r.stop])  # type: ignore[misc]
        named = dict(zip(self._names, asleep.triple, strict=True))
        named |= {f"{self._names[part]}@{slot}": moment for (part, slot), moment in asleep.moments.items()}
        for name, tensor in named.items() if len(asleep) else ():
            self._snapshot.set(Spec(name + ASLEEP_MARK, tuple(tensor.shape)), tensor)


def _extended(awake: Directions, asleep: Directions, count: int, seed: int) -> tuple[Directions, Directions]:
    """The latest sleepers wake first. Like new directions they come in faint, so the function hardly moves."""
    staying = max(0, len(asleep) - count)
    faint = factors.faint(awake.triple)
    woken = asleep.take(range(staying, len(asleep)))
    lengths_R = woken.triple._replace(s_R=torch.ones(len(woken))).strengths().clamp(min=1e-12)
    new = Directions(factors.newborn(awake.triple, count - len(woken), seed), {})
    return awake.join(woken.with_scales((faint / lengths_R).copysign(woken.triple.s_R))).join(new), asleep.take(
        range(staying)
    )


def review(snapshot: Snapshot, job: Job, asked: Review, step: int, check: Callable[[], None]) -> RankReport:
    tally = RankReport()
    for each in job.model.factored:
        check()
        spec = each.matrix.spec
        matrix = _Matrix(snapshot, each, job)
        asleep = matrix.take_pruned(awake := matrix.awake())
        more = asked.target.rank_of(spec.name, spec.shape) - len(awake)
        if len(awake) < asked.flat_up_to and factors.is_flat(awake.triple):
            more = min(2 * len(awake), asked.flat_up_to, *spec.shape) - len(awake)
        tired = awake.take([])
        if asked.sleeps:
            awake, tired = awake.without_superfluous()
        if asked.refactors or more < 0:
            awake = awake.diagonalised()
        if more > 0:
            tally.revived = tally.revived + min(more, len(asleep))
            tally.made = tally.made + max(0, more - len(asleep))
            awake, asleep = _extended(awake, asleep, more, derive_seed(job.seed, "directions", step, spec.name))
        elif more < 0:
            tally.dropped += len(awake) - (kept := max(1, len(awake) + more))
            awake = awake.take(range(kept))
        matrix.store(awake, asleep.join(tired), job.optimizer_config.state_bits)
        tally.ranks[spec.name] = len(awake)
        tally.slept = tally.slept + len(tired)
    return tally
