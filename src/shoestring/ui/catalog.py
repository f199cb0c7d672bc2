"""The tasks in a newcomer's words, and the models that the page suggests for each."""

from dataclasses import dataclass
from typing import NamedTuple

from shoestring.models.gguf import ollama


class Suggestion(NamedTuple):
    model: str
    title: str
    remark: str


@dataclass(frozen=True)
class Kind:
    objective: str
    title: str
    given: str  # what the model reads
    learned: str  # what it gives back
    explanation: str = ""
    models: tuple[Suggestion, ...] = ()
    tunes_a_chat_model: bool = False  # with --lora, and so from a GGUF file or Ollama too


_CHAT_MODELS = (
    Suggestion("HuggingFaceTB/SmolLM2-135M-Instruct", "Small", "Quick to train. Start with this one."),
    Suggestion("HuggingFaceTB/SmolLM2-360M-Instruct", "Medium", "Knows more, and writes better."),
    Suggestion("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Large", "The most able of the three, and by far the slowest."),
)
_SENTENCE_MODELS = (
    Suggestion("sentence-transformers/all-MiniLM-L6-v2", "Small", "Quick to train, for English. Start with this one."),
    Suggestion("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "Multilingual", "For other languages."),
)
_LARGE_ENCODER = Suggestion("answerdotai/ModernBERT-base", "Large", "For English. Much slower, and often better.")
_ENCODERS = (_SENTENCE_MODELS[0], _LARGE_ENCODER, _SENTENCE_MODELS[1])
_RERANKER = Suggestion("cross-encoder/ms-marco-MiniLM-L6-v2", "Small", "For English. It is good at this already.")
WRITERS = (
    Suggestion("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Recommended", "A download of 3.4 GB."),
    Suggestion("HuggingFaceTB/SmolLM2-360M-Instruct", "Quick", "A download of 720 MB. Many of its questions are poor."),
)

KINDS = {
    kind.objective: kind
    for kind in (
        Kind("causal", "Answer questions", "Question", "Answer", "", _CHAT_MODELS, tunes_a_chat_model=True),
        Kind(
            "classify",
            "Sort texts into categories",
            "Text",
            "Category",
            "The model learns to choose the category of a new text.",
            _ENCODERS,
        ),
        Kind(
            "embed",
            "Search for the right passage",
            "Question",
            "Passage",
            "The model learns to find the passage that fits a question. It writes nothing, so it invents nothing.",
            _SENTENCE_MODELS,
        ),
        Kind(
            "rerank",
            "Put search results in order",
            "Question",
            "Passage",
            "The model learns to judge how well a passage fits a question.",
            (_RERANKER,),
        ),
        Kind(
            "tag", "Mark names in a text", "Text", "Names", "The model learns to find such names in a text.", _ENCODERS
        ),
        Kind(
            "dpo",
            "Prefer good answers to bad ones",
            "Question",
            "Better answer",
            "The model learns to answer more like the better answers.",
            _CHAT_MODELS,
            tunes_a_chat_model=True,
        ),
    )
}
ROLE_TITLES = {
    "prompt": "Questions",
    "response": "Answers",
    "text": "Texts",
    "label": "Categories",
    "query": "Questions",
    "passage": "Passages",
    "entities": "Names",
    "chosen": "Better answers",
    "rejected": "Worse answers",
}


def ollama_models() -> list[Suggestion]:
    return [Suggestion(name, name, "From Ollama, on this computer.") for name in ollama.names()]


def kind_of(objective: str | None) -> Kind:
    """A run that began in a terminal may have an objective that the page does not offer."""
    return KINDS.get(objective or "causal") or Kind(str(objective), str(objective), "Question", "Answer")
