"""JSON values that hold many records: a table as pandas or `datasets` writes it, or an article of SQuAD."""

from collections.abc import Callable, Iterator
from typing import Any

Row = tuple[str, object]  # with its place


def is_collection(value: object) -> bool:
    """SQuAD's articles have paragraphs, and those have questions."""
    return isinstance(value, dict) and any(_objects(value.get(key)) for key in ("paragraphs", "qas"))


def _objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _by_column(table: dict[str, Any]) -> list[dict[str, Any]] | None:
    """From {"a": {"0": ..., "1": ...}, "b": ...}, which is pandas' default, or from {"a": [...], "b": [...]}."""
    columns = list(table.values())
    if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        if columns[0] and all(index.lstrip("-").isdecimal() for index in columns[0]):
            return [{name: column[index] for name, column in table.items()} for index in columns[0]]
    elif all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        has_text = any(all(isinstance(cell, str) for cell in column) for column in columns)
        if has_text and not any(map(_objects, columns)):
            return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _table_rows(table: dict[str, Any], is_record: Callable[[object], bool]) -> list[dict[str, Any]] | None:
    if is_record(table):
        return _by_column(table)
    names = table.get("columns")
    rows = table.get("data")
    if isinstance(names, list) and isinstance(rows, list):  # pandas' orient="split"
        fits = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if fits else None
    records = list(table.values())  # each under its index or id
    if _objects(records) and len(records) > 1 and all(map(is_record, records)):
        return records
    inner = [key for key, value in table.items() if isinstance(value, dict) and "messages" in value]
    if len(inner) == 1:  # a request, with what is said about it beside it
        return [{key: value for key, value in table.items() if key != inner[0]} | table[inner[0]]]
    return None


def unpacked(place: str, value: object, is_record: Callable[[object], bool]) -> Iterator[Row]:
    """The value itself, if it holds no others."""
    if isinstance(value, list) and _objects(value) and value[0].keys() & {"role", "from"}:
        yield place, {"messages": value}
    elif not isinstance(value, dict) or not value:
        yield place, value
    elif is_collection(value):
        for paragraph in value.get("paragraphs") or [value]:
            for number, question in enumerate(paragraph.get("qas") or (), 1):
                context = {"context": paragraph.get("context")}
                yield f"{place}, question {number}", context | question if isinstance(question, dict) else question
    elif rows := _table_rows(value, is_record):
        yield from ((f"{place}, row {number}", row) for number, row in enumerate(rows, 1))
    else:
        yield place, value
