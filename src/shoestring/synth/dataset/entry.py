"""One `synth` command: read, forecast, write what is still missing, and report."""

import contextlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shoestring.data import OnProgress
from shoestring.errors import InputError
from shoestring.settings.schema import Settings, StrPath
from shoestring.settings.units import counted, format_duration
from shoestring.synth.dataset.inputs import Job
from shoestring.synth.dataset.output import Output
from shoestring.synth.dataset.reading import find_units, read_job
from shoestring.synth.dataset.units import Ask, ChatWriter, Exchange, Reply, Row, Unit
from shoestring.system.files import locked, write_json
from shoestring.system.power import staying_awake

SETTINGS = ("columns", "decline", "skip_bad", "seed", "base_bits", "memory", "threads")
_GROUP_TOKENS = 12_000  # of the units that are written together. A kill loses at most that work.
_MOST_NAMED = 10
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Synthesized:
    out: Path
    rows: int  # in the file
    added: int  # by this call
    dropped: dict[str, int]  # by reason
    missed: tuple[str, ...]  # the places for which the writer wrote nothing of use


def _groups(units: Iterable[Unit]) -> Iterator[list[Unit]]:
    """The first unit goes alone, so that there is soon something to read."""
    group: list[Unit] = []
    room = 1
    for unit in units:
        group.append(unit)
        room -= max(1, unit.tokens)
        if room <= 0:
            yield group
            group = []
            room = _GROUP_TOKENS
    if group:
        yield group


def _written(group: list[Unit], writer: ChatWriter, replied: OnProgress) -> Iterator[tuple[Unit, list[Row]]]:
    """All units ask together, round by round. Each is yielded as soon as it needs no further reply."""
    exchanges = {unit: unit.exchange() for unit in group}
    asking: dict[Unit, list[Ask]] = {}

    def advance(unit: Unit, exchange: Exchange, replies: list[Reply] | None) -> Iterator[tuple[Unit, list[Row]]]:
        try:
            asks = next(exchange) if replies is None else exchange.send(replies)
            while not asks:
                asks = exchange.send([])
            asking[unit] = asks
        except StopIteration as end:
            yield unit, end.value

    for unit in group:
        yield from advance(unit, exchanges[unit], None)
    is_first_round = True
    while asking:
        places = [(unit, index) for unit, asks in asking.items() for index in range(len(asks))]
        asks = [asking[unit][index] for unit, index in places]
        replies: dict[Unit, list[Reply | None]] = {unit: [None] * len(own) for unit, own in asking.items()}
        asking.clear()
        for count, (number, reply) in enumerate(writer.replies(asks), 1):
            unit, index = places[number]
            replies[unit][index] = reply
            if is_first_round:
                replied("", count, len(asks))
            if None not in replies[unit]:
                yield from advance(unit, exchanges[unit], [each for each in replies[unit] if each is not None])
        is_first_round = False


class _Clock:
    """Shows the progress and the time left, and keeps both in a file for other programs."""

    def __init__(self, out: Path, total: int, seconds_per_token: float, progress: OnProgress) -> None:
        self.path = out.with_name(out.name + ".progress.json")
        self._total = total
        self._seconds_per_token = seconds_per_token
        self._progress = progress
        self._began = self._saved_at = time.monotonic()
        self._done = 0
        self.group_tokens = 0

    def replied(self, _: str, count: int, total: int) -> None:
        done = self._done + self.group_tokens * count // total
        self._progress("Writing", done, self._total)
        if not count or time.monotonic() > self._saved_at + 1:
            self._saved_at = time.monotonic()
            left = (self._total - done) * self._seconds_per_token
            write_json(self.path, {"what": "Writing", "done": done, "total": self._total, "seconds_left": left})

    def finish_group(self) -> None:
        self._done += self.group_tokens
        if self._total > self._done >= _GROUP_TOKENS:  # a first unit alone is far slower than a batch
            self._seconds_per_token = (time.monotonic() - self._began) / self._done
            log.info("About %s left.", format_duration((self._total - self._done) * self._seconds_per_token))


@contextlib.contextmanager
def _opened_writer(model: str, url: str | None, settings: Settings) -> Iterator[ChatWriter]:
    """Only a writer that runs here needs torch."""
    if url:
        from shoestring.synth.dataset.server_writer import ServerWriter

        with contextlib.closing(ServerWriter(model, url, settings.seed or 0)) as server:
            yield server
    else:
        from shoestring.synth.dataset.local_writer import LocalWriter

        with contextlib.closing(LocalWriter(model, settings)) as local:
            yield local


def _distinct(units: Iterable[Unit], known: Iterable[str] = ()) -> Iterator[Unit]:
    seen = set(known)
    for unit in units:
        if unit.id not in seen:
            seen.add(unit.id)
            yield unit


def _described(nouns: Counter[str]) -> str:
    return " and ".join(counted(count, noun) for noun, count in nouns.items())


def _write(units: Iterator[Unit], tokens: int, writer: ChatWriter, output: Output, progress: OnProgress) -> Synthesized:
    first = next(units)
    sample = next(first.exchange(), None)
    seconds_per_token = writer.seconds_per_token(sample[0] if sample else Ask([{"role": "user", "content": "Hi"}], 8))
    log.info("With %s, that will take about %s.", writer.name, format_duration(tokens * seconds_per_token))
    clock = _Clock(output.path, max(1, tokens), seconds_per_token, progress)
    before = output.rows
    dropped = Counter[str]()
    missed = []
    try:
        for group in _groups(itertools.chain([first], units)):
            clock.group_tokens = sum(unit.tokens for unit in group)
            clock.replied("", 0, 1)
            for unit, rows in _written(group, writer, clock.replied):
                added = output.add(unit.id, [row | {"written_by": row.get("written_by", writer.name)} for row in rows])
                dropped += unit.dropped + Counter({"the file has that question already": len(rows) - len(added)})
                if unit.tokens and not any(row["written_by"] for row in added):
                    missed.append(unit.place)
                missed += unit.gaps
            clock.finish_group()
    finally:
        clock.path.unlink(missing_ok=True)
    return Synthesized(output.path, output.rows, output.rows - before, dict(dropped.most_common()), tuple(missed))


def _report(result: Synthesized) -> None:
    if result.dropped:
        log.info("Dropped %s of what the writer wrote:", f"{sum(result.dropped.values()):,}")
    for reason, count in result.dropped.items():
        log.info("%7s  %s", f"{count:,}", reason)
    for place in result.missed[:_MOST_NAMED]:
        log.warning("Nothing usable was written for %s.", place)
    if more := len(result.missed[_MOST_NAMED:]):
        log.warning("Nor for %s more.", f"{more:,}")
    if not result.rows:
        raise InputError("the writer wrote nothing that passed the checks.\nTry a larger chat model as --writer.")


def _run(settings: Settings, model: str, url: str | None, job: Job | None, progress: OnProgress) -> Synthesized:
    """`settings` has the data and the output. Nothing is changed until the data is read and the writer is found."""
    out = Path(str(settings.out)).expanduser()
    if out.suffix.lower() != ".jsonl" or out.is_dir():
        raise InputError(f"synth writes a JSONL file, and --out is {out}.\nEnd its name in .jsonl.")
    if url and (local := [name for name in ("memory", "threads", "base_bits") if getattr(settings, name)]):
        raise InputError(f"--{local[0].replace('_', '-')} has no effect on a server's writer.\nLeave it out.")
    progress("Reading", 0, 0)
    units = find_units(settings, job, out)
    found = Counter[str]()
    sizes: dict[str, tuple[str, int]] = {}
    for unit in units():
        found[unit.noun] += 1
        sizes[unit.id] = unit.noun, unit.tokens
    if not found:
        raise InputError("the data holds no text.\nGive documents, a table, or a text with one input a line.")
    if settings.decline and "fact" not in found:
        raise InputError("--decline has no effect, as the data is no table of questions and answers.\nLeave it out.")
    repeats = found.total() - len(sizes)
    log.info("Read %s%s.", _described(found), f", of which {repeats:,} repeat another" if repeats else "")

    with locked(out), staying_awake(), _opened_writer(model, url, settings) as writer:
        output = Output(out)
        output.open(sizes)
        left = [size for unit, size in sizes.items() if unit not in output.done]
        result = Synthesized(out, output.rows, 0, {}, ())
        if left and output.done:
            log.info("%s has the others, so only %s to write.", out, _described(Counter(noun for noun, _ in left)))
        if left:
            progress("Loading", 0, 0)
            result = _write(_distinct(units(), output.done), sum(n for _, n in left), writer, output, progress)
    _report(result)
    return result


def synthesize(
    *data: StrPath,
    writer: StrPath,
    out: StrPath,
    writer_url: str | None = None,
    instruction: str | None = None,
    examples: StrPath | None = None,
    labels: str | Sequence[str] | None = None,
    schema: StrPath | None = None,
    max_tokens: int | None = None,
    on_progress: OnProgress | None = None,
    **settings: object,
) -> Synthesized:
    """Have `writer` write training data into `out`. The arguments are the flags of `shoestring synth`."""
    if unknown := [name for name in settings if name not in SETTINGS]:
        raise InputError(f"synth has no setting {unknown[0]}.\nIt takes {', '.join(SETTINGS)}.")
    if not data:
        raise InputError("synth was given no data.\nName documents, a table, or a text with one input a line.")
    given = Settings.parse(settings | {"data": data, "out": out})
    job = read_job(given, instruction, examples, labels, schema, max_tokens)
    return _run(given, str(writer), writer_url, job, on_progress or (lambda *_: None))
