"""Which files the DATA arguments stand for."""

import contextlib
import glob
import os
import re
import shlex
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from shoestring.data.readers.files import PACKINGS, file_system, is_url, naming_failures, stamp
from shoestring.data.readers.splits import Split, classify
from shoestring.errors import InputError
from shoestring.runs.folder import is_run

Rules = tuple[tuple[Path, Any], ...]  # the .gitignore files above an entry, nearest first
CACHE_TAG = "CACHEDIR.TAG"  # https://bford.info/cachedir/
STANDARD_LIBRARY = "Python's standard library"
_HUB_ADDRESS = re.compile(r"hf://(datasets/|spaces/)?(?!buckets/)")
_NOT_LIBRARY_CODE = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


@dataclass
class DataSource:
    """One argument. A file that it names must be readable; a file found through it may be skipped."""

    name: str
    paths: list[str] = field(default_factory=list)
    is_file: bool = False
    validation: list[str] = field(default_factory=list)  # the files of a folder's validation split
    skipped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by reason

    def size(self) -> int:
        """About how many bytes of text it holds."""
        return sum(text_size(path) for path in self.paths)


def text_size(path: str) -> int:
    return stamp(path)[0] * (3 if path.lower().endswith((*PACKINGS, ".parquet", ".xlsx")) else 1)


def _why_not_by_name(path: PurePath) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if path.name.startswith("~$") or path.name.endswith(("~", "#", ".lock", ".swp")):
        return "a lock or backup file"
    return None


def _why_not_data(path: Path) -> str | None:
    if reason := _why_not_by_name(path):
        return reason
    if path.is_dir():
        own = path.name == "__pycache__" or (path / CACHE_TAG).exists() or is_run(path)
        return "a run folder or cache" if own else None
    return None if path.is_file() else "not a regular file"


def _with_rules(folder: Path, rules: Rules | None) -> Rules | None:
    if rules is None or not (file := folder / ".gitignore").is_file():
        return rules
    import pathspec

    patterns = list[Any]()
    with naming_failures(str(file)):
        lines = file.read_text("utf-8-sig", "replace").splitlines()
    for line in lines:
        with contextlib.suppress(ValueError):  # git, too, passes over a pattern that makes no sense
            patterns += pathspec.GitIgnoreSpec.from_lines([line]).patterns
    return ((folder, pathspec.GitIgnoreSpec(patterns)), *rules)


def _is_ignored(path: Path, rules: Rules | None) -> bool:
    """The nearest file that has a say decides."""
    verdicts = (
        spec.check_file(path.relative_to(top).as_posix() + ("/" if path.is_dir() else "")).include
        for top, spec in rules or ()
    )
    return next((bool(verdict) for verdict in verdicts if verdict is not None), False)


def _walk(path: Path, source: DataSource, above: tuple[str, ...] = (), rules: Rules | None = None) -> Iterator[str]:
    """Files in the order of their names, so that a moved folder reads the same."""
    if not path.is_dir():
        yield str(path)
        return
    if (real := os.path.realpath(path)) in above:
        source.skipped["a link to its own folder"].append(str(path))
        return
    try:
        entries = sorted(path.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"cannot list {path}: {error.strerror}.\nAllow reading it, or leave it out.") from None
    yield from _visit(entries, source, (*above, real), _with_rules(path, rules))


def _visit(
    entries: list[Path], source: DataSource, above: tuple[str, ...] = (), rules: Rules | None = None
) -> Iterator[str]:
    for entry in entries:
        if reason := _why_not_data(entry) or ("ignored by .gitignore" if _is_ignored(entry, rules) else ""):
            source.skipped[reason].append(str(entry))
        else:
            yield from _walk(entry, source, above, rules)


def _standard_library() -> DataSource:
    root = Path(sysconfig.get_path("stdlib"))
    paths: list[str] = []
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - _NOT_LIBRARY_CODE)
        paths += [os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")]
    if not paths:
        raise InputError(f"this Python has no source files in {root}.\nName some text to train on.")
    return DataSource(STANDARD_LIBRARY, [path for path in paths if os.path.getsize(path)])


def pinned(name: str) -> str:
    """A Hub address with its commit in it, so that a resumed run reads the same files."""
    if not (match := _HUB_ADDRESS.match(name)) or re.search("@[0-9a-f]{40}(/|$)", name):
        return name
    import huggingface_hub

    with naming_failures(name):
        found = file_system(name)[0].resolve_path(name)
        info = huggingface_hub.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision)
    return f"hf://{match[1] or ''}{found.repo_id}@{info.sha}/{found.path_in_repo}"


def unpinned(name: str) -> str:
    return re.sub("@[^/]+", "", name, count=1).rstrip("/") if _HUB_ADDRESS.match(name) else name


def _remote(name: str) -> DataSource:
    with naming_failures(name):
        system, inner = file_system(name)
        source = DataSource(name, is_file=not glob.has_magic(inner.partition("?")[0]) and system.isfile(inner))
        found = []
        if not source.is_file:
            found = system.glob(inner) if glob.has_magic(inner) else system.find(inner)
        for path in sorted(found):
            parts = PurePath(path).parts[len(PurePath(inner).parts) - 1 :]
            if reason := next(filter(None, (_why_not_by_name(PurePath(part)) for part in parts)), None):
                source.skipped[reason].append(path)
            elif system.isfile(path):
                source.paths.append(system.unstrip_protocol(path))
    source.paths += [name] if source.is_file else []
    if not source.paths and not source.skipped:
        raise InputError(f"there is nothing at {name}.\nCheck the address, the network and your access.")
    return source


def _source(name: str, *, ignoring: bool) -> DataSource:
    if is_url(name):
        return _remote(name)
    path = Path(name).expanduser()
    source = DataSource(name, is_file=path.is_file())
    if path.is_dir() and is_run(path):
        raise InputError(f"{name} is a run folder, not data.\nTo continue it: shoestring resume {shlex.quote(name)}")
    if path.is_file() or path.is_dir():
        source.paths = list(_walk(path, source, rules=() if ignoring else None))
        if ignoring and not source.paths:  # a folder of data that is kept out of git as a whole
            return _source(name, ignoring=False)
    elif path.exists():
        raise InputError(f"{name} is a pipe or a device, and data is read more than once.\nSave it to a file.")
    elif matches := sorted(glob.glob(str(path), recursive=True)):
        outside_runs = [Path(match) for match in matches if not any(map(is_run, Path(match).parents))]
        source.paths = list(dict.fromkeys(_visit(outside_runs, source)))
    else:
        raise InputError(f"{name} does not exist.\nCheck the path; DATA is files, folders, globs or URLs.")
    return source


def _select_split(source: DataSource, wanted: Split) -> None:
    """Keep the files of that split. For training, those of the validation split are set aside."""
    if source.is_file or len(source.paths) < 2:
        return
    top = os.path.commonpath([os.path.dirname(path) for path in source.paths])
    kinds = classify([PurePath(os.path.relpath(path, top or ".")) for path in source.paths])
    if wanted not in kinds:
        wanted = next((other for other in ("validation", "test") if wanted != "train" and other in kinds), "train")
    paths = source.paths
    source.paths = []
    for path, kind in zip(paths, kinds, strict=True):
        if (kind or "train") == wanted:
            source.paths.append(path)
        elif kind == "validation" and wanted == "train":
            source.validation.append(path)
        else:
            reason = "about the data" if kind == "description" else f"the {kind or 'train'} split"
            source.skipped[reason].append(path)


def find_sources(names: Sequence[str], split: Split = "train") -> list[DataSource]:
    sources = [_source(name, ignoring=True) for name in names]
    for source in sources:
        _select_split(source, split)
    return sources or [_standard_library()]


def validation_sources(sources: Sequence[DataSource]) -> list[DataSource]:
    """The validation splits that came with the data."""
    return [DataSource(f"the validation split of {each.name}", each.validation) for each in sources if each.validation]
