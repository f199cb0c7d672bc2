"""Which codec turns each part of the data into samples, for each objective."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoestring.data.chat.examples import ChatPreprocessor, report_cuts
from shoestring.data.chat.format_2 import Format2Chat
from shoestring.data.chat.template import Chat
from shoestring.data.sampling.batches import Samples
from shoestring.data.sampling.feedback import PreferencePreprocessor
from shoestring.data.sampling.labels import Framing, LabelPreprocessor, report_label_cuts
from shoestring.data.sampling.masking import MaskedPreprocessor
from shoestring.data.sampling.token_files import Preprocessor, TextPreprocessor
from shoestring.data.scan import Part
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.runs import formats
from shoestring.settings.feedback import Feedback
from shoestring.settings.schema import Objective


@dataclass(frozen=True)
class Task:
    objective: Objective
    add_special_tokens: bool
    labels: Sequence[str]
    seq: int
    run_format: int = formats.RUN
    feedback: Feedback | None = None

    def codec(self, part: Part, tokenizer: Tokenizer, system: str | None, *, skip_bad: bool) -> Preprocessor:
        if self.objective == "classify":
            require_labels(not part.is_chat)
            framing = Framing(tokenizer, self.seq, add_special_tokens=self.add_special_tokens)
            return LabelPreprocessor(tokenizer, self.labels, framing, skip_bad=skip_bad)
        if self.feedback:
            if not part.is_chat:
                raise InputError(
                    f"--objective {self.feedback.kind} needs records, and the data has plain text.\nLeave it out."
                )
            return PreferencePreprocessor(Chat(tokenizer, system), self.seq, self.feedback, skip_bad=skip_bad)
        if not part.is_chat:
            return (MaskedPreprocessor if self.objective == "masked" else TextPreprocessor)(tokenizer, self.seq)
        if self.objective == "masked":
            raise InputError(
                "a masked model learns from text, and the data has conversations.\nAdd --columns text=NAME."
            )
        if self.run_format < 3:
            return ChatPreprocessor(Format2Chat(tokenizer, system), self.seq, skip_bad=skip_bad)
        codec = ChatPreprocessor(Chat(tokenizer, system), self.seq, skip_bad=skip_bad)
        codec.labels += (self.run_format,)  # a shared cache may hold an older run's tokens of the same data
        return codec


def require_labels(has_plain_text: object) -> None:
    if has_plain_text:
        raise InputError(
            "a classifier needs a label for every text, and the data has text without.\n"
            "Give tables or JSONL with the columns text and label, or name them: --columns text=A,label=B."
        )


def report_all_cuts(files: Sequence[Samples], seq: int, purpose: str) -> None:
    report_cuts(files, seq, purpose)
    report_label_cuts(files, seq, purpose)
