"""`data`."""

import contextlib
import functools
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from shoestring.cli.arguments import Files, Json
from shoestring.cli.flags import takes_settings
from shoestring.display.console import print_table, printable, say
from shoestring.display.progress import Display
from shoestring.errors import InputError
from shoestring.settings.schema import HELD_OUT, Settings
from shoestring.tasks import recognised_task, task_named, with_recognised_task

if TYPE_CHECKING:
    from shoestring.data.readers.records import Conversation, TaskRecord
    from shoestring.data.scan import DatasetScan
    from shoestring.data.tokenizers.tokenizer import Tokenizer

_SHOWN = 600  # characters of a text
_RECORD_TITLES = {"labelled": "Labelled texts", "queries": "Queries", "tagged": "Tagged texts"}


def _with_class_name(record: "TaskRecord", classes: dict[str, str]) -> "TaskRecord":
    """A label that is spelt in two ways is shown as it is learned."""
    from shoestring.data.readers.records import Labelled

    if not isinstance(record, Labelled):
        return record
    return replace(record, messages=Labelled.of(record.text, classes.get(record.label, record.label)).messages)


def _print_records(scan: "DatasetScan", system: str | None, classes: dict[str, str]) -> None:
    from shoestring.data.readers.records import Conversation, TaskRecord

    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    for document in scan.documents():
        if isinstance(document, TaskRecord):
            print(printable(_with_class_name(document, classes).as_json()))
            continue
        if isinstance(document, Conversation):
            opening = (
                [{"role": "system", "content": system}] if system and document.messages[0]["role"] != "system" else []
            )
            print(printable(replace(document, messages=opening + document.messages).as_json()))
            continue
        print('{"text": "', end="")
        for chunk in [document] if isinstance(document, str) else document:
            print(printable(json.dumps(chunk, ensure_ascii=False)[1:-1]), end="")
        print('"}')


def _tokenizer(settings: Settings) -> "Tokenizer":
    from shoestring.data.tokenizers import saved as saved_tokenizers
    from shoestring.data.tokenizers import tokenizer

    if settings.is_tuning:
        from shoestring.models.saved import tokenizer_of

        return tokenizer_of(str(settings.model))
    return saved_tokenizers.given_tokenizer(settings.tokenizer or "bytes") or tokenizer.bytes_tokenizer()


def _answers(conversation: "Conversation") -> list[tuple[str, "Conversation"]]:
    """Both of a pair, and what each is called."""
    from shoestring.data.readers.records import PreferenceExample

    if not isinstance(conversation, PreferenceExample):
        return [("", conversation)]
    if conversation.rejected:
        return [(", chosen", conversation), (", rejected", replace(conversation, messages=conversation.rejected))]
    return [(", good" if conversation.is_good else ", bad", conversation)]


def _marked(scan: "DatasetScan", settings: Settings, classes: dict[str, str]) -> Iterator[str]:
    from shoestring.data.chat.adapting import adapt_template
    from shoestring.data.chat.template import Chat
    from shoestring.data.readers.records import BadRecord, Conversation, Prompt, TaskRecord

    tokenizer = _tokenizer(settings)
    seq = settings.seq or 2**30
    adapt_template(tokenizer, has_reasoning=scan.stats.has_reasoning, is_head_frozen=False)
    chat = functools.cache(lambda: Chat(tokenizer, settings.system))
    for document in scan.documents():
        if isinstance(document, TaskRecord):
            yield f"--- {document.place}\n{_with_class_name(document, classes).marked()}"
            continue
        if not isinstance(document, Conversation):
            text = document if isinstance(document, str) else next(document)
            yield f"--- text: every token is supervised\n⟦{text[:_SHOWN]}{'...' if len(text) > _SHOWN else ''}⟧"
            continue
        try:
            if isinstance(document, Prompt):
                prompt = tokenizer.decode(chat().prompt(document.messages, document.tools))
                expecting = f", expecting {document.expected!r}" if document.expected else ""
                yield f"--- {document.place}: a prompt{expecting}\n{prompt}"
                continue
            examples = [(name, each) for name, one in _answers(document) for each in chat().examples(one, seq)]
        except BadRecord as bad:
            raise bad.at(document.place) from None
        for name, (ids, loss_mask) in examples:
            kept = list(zip(ids, loss_mask, strict=True))[: seq + 1]
            runs = [
                (flag, [index for index, _ in run]) for flag, run in itertools.groupby(kept, key=lambda pair: pair[1])
            ]
            text = "".join(f"⟦{tokenizer.decode(run)}⟧" if flag else tokenizer.decode(run) for flag, run in runs)
            cut = f", {len(ids) - len(kept)} cut off" if len(ids) > len(kept) else ""
            counts = f"{len(kept)} tokens, {sum(flag for _, flag in kept)} supervised{cut}"
            yield f"--- {document.place}{name}: {counts}\n{text}"


@takes_settings(["columns", "system", "skip_bad", "model", "objective", "tokenizer", "seq"])
def data(
    *files: Files,
    jsonl: Annotated[bool, Parameter(help="Print the records as they were understood.")] = False,
    show: Annotated[
        int | None, Parameter(help="Print this many as --model sees them, with what it learns in ⟦ ⟧.")
    ] = None,
    as_json: Json = False,
    **settings: object,
) -> None:
    """Show what is read from data, what is skipped and why, and which tokens are supervised."""
    from shoestring.data.readers.layouts.labels import class_names
    from shoestring.data.readers.options import ReaderOptions
    from shoestring.data.readers.sources import find_sources
    from shoestring.data.scan import DatasetScan, Part

    given = Settings.parse(settings)
    if jsonl + as_json + (show is not None) > 1 or (show is not None and show < 1):
        raise InputError("--jsonl, --json and --show N each choose what is printed.\nGive one, with N from 1.")
    if show is None and (given.model or given.tokenizer or given.seq):
        show = 3 * (not jsonl and not as_json)
    sources = find_sources(files)
    given = with_recognised_task(given.changed(data=files))
    found_task = None if given.objective else recognised_task(given)
    if found_task and found_task.records != "labelled":  # a language model may learn such texts without their labels
        say(f"The data has {found_task.data_description}, so the objective is {found_task.name}.")
        given = given.changed(objective=found_task.name)
    task = task_named(given.objective or "causal")
    records = task.records
    with Display() as display:
        scan = DatasetScan(sources, ReaderOptions.of(given, records), display.progress)
    share = task.hold_out_share(scan)
    scan.hold_out(0.0 if any(source.validation for source in sources) else share or HELD_OUT)
    scan.require_columns_used()
    classes = class_names(scan.stats)
    for source in sources:
        if source.validation:
            say(f"Training validates on {', '.join(source.validation)}.")
    if jsonl:
        _print_records(scan, given.system, classes)
        return
    if show:
        is_paired = records == "pairs"
        print(printable("\n\n".join(itertools.islice(_marked(scan, given, classes), show * (2 if is_paired else 1)))))
        return
    counts = Counter[str]()
    for piece in scan.pieces(Part(is_chat=True)):
        counts.update(conversations=1, held_out=piece.held_out)
    skipped = scan.stats.skipped + Counter[str]()
    for source in sources:
        skipped.update({reason: len(paths) for reason, paths in source.skipped.items()})
    text = scan.size(Part())
    if as_json:
        found = {
            "records": scan.stats.layouts.total(),
            "conversations": counts["conversations"],
            "text_characters": text,
        }
        print(json.dumps(found | {"layouts": scan.stats.layouts, "skipped": skipped}))
        return
    rows = {"Text": f"{text:,} characters"} if text else {}
    if counts:
        held_out = f", of which {counts['held_out']:,} are held out without --val"
        remark = held_out if share else ", all of which a fine-tune learns"
        rows[_RECORD_TITLES.get(records, "Conversations")] = f"{counts['conversations']:,}{remark}"
    if classes:
        rows["Labels"] = f"{len(set(classes.values())):,}"
    if verdicts := scan.stats.verdicts:
        rows["Answers"] = f"{verdicts[True]:,} good, {verdicts[False]:,} bad"
    print_table(
        rows | {"Skipped": "; ".join(f"{count:,} ({reason})" for reason, count in skipped.items()) or "nothing"}
    )
