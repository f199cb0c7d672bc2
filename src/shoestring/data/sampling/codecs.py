"""Which codec turns each part of the data into samples, for each objective."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoestring.data.chat.examples import ChatCodec, report_cuts
from shoestring.data.chat.template import Chat
from shoestring.data.sampling.batches import Samples
from shoestring.data.sampling.labels import Framing, LabelCodec, report_label_cuts
from shoestring.data.sampling.masking import MaskedCodec
from shoestring.data.sampling.token_files import Codec, TextCodec
from shoestring.data.survey import Part
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.settings.schema import Objective


@dataclass(frozen=True)
class Task:
    objective: Objective
    is_encoder: bool
    labels: Sequence[str]
    seq: int

    def codec(self, part: Part, tokenizer: Tokenizer, system: str | None, *, skip_bad: bool) -> Codec:
        if self.objective == "classify":
            require_labels(not part.is_chat)
            framing = Framing(tokenizer, self.seq, is_encoder=self.is_encoder)
            return LabelCodec(tokenizer, self.labels, framing, skip_bad=skip_bad)
        if not part.is_chat:
            return (MaskedCodec if self.objective == "masked" else TextCodec)(tokenizer, self.seq)
        if self.objective == "masked":
            raise InputError(
                "a masked model learns from text, and the data has conversations.\nAdd --columns text=NAME."
            )
        return ChatCodec(Chat(tokenizer, system), self.seq, skip_bad=skip_bad)


def require_labels(has_plain_text: object) -> None:
    if has_plain_text:
        raise InputError(
            "a classifier needs a label for every text, and the data has text without.\n"
            "Give tables or JSONL with the columns text and label, or name them: --columns text=A,label=B."
        )


def report_all_cuts(files: Sequence[Samples], seq: int, purpose: str) -> None:
    report_cuts(files, seq, purpose)
    report_label_cuts(files, seq, purpose)
