"""The model that a run learns from. As with a fine-tune's base, the run keeps its own copy of the weights."""

from dataclasses import replace

from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.models.build import build_model
from shoestring.models.hf_config import from_hf_config
from shoestring.models.loading import weight_sources
from shoestring.objectives.distillation import TEACHER
from shoestring.runs.folder import RunFolder
from shoestring.settings.schema import Settings
from shoestring.store.tensor_files import Source
from shoestring.system.uncached import checksum
from shoestring.training.setup.base import Base, find_model, keep_model


def find_teacher(settings: Settings, earlier: RunFolder | None, tokenizer: Tokenizer | None) -> Base | None:
    """`tokenizer` is the student's, if it has one yet."""
    if not settings.teacher:
        return None
    if earlier and tokenizer and (record := earlier.record().teacher) and record.name == settings.teacher:
        return Base(record.name, record.commit, from_hf_config(record.config, earlier.path), tokenizer)
    teacher = find_model(settings.teacher, "--teacher")
    if not teacher.config.generates:
        raise InputError(f"--teacher {settings.teacher} does not predict the next token.\nGive a language model.")
    if (tokenizer and tokenizer.vocabulary != teacher.tokenizer.vocabulary) or (not tokenizer and settings.tokenizer):
        raise InputError(
            f"--teacher {settings.teacher} has another tokenizer than the model in training.\n"
            "Give a teacher of the same family; from scratch, leave out --tokenizer to take the teacher's."
        )
    return teacher


def teacher_sources(teacher: Base, folder: RunFolder, weight_bits: int) -> dict[str, Source]:
    """A run that has come from its mirror has no files of the teacher yet, and fetches them again."""
    recorded = folder.record().teacher if folder.has_started else None
    known = recorded.files if recorded else None
    if known is None or not all(
        (folder.teacher / n).is_file() and checksum(folder.teacher / n) == known[n] for n in known
    ):
        record = keep_model(teacher, folder.teacher)
        if known not in (None, record.files):
            raise InputError(f"the teacher, {teacher.name}, has changed since the run began.\nPut it back as it was.")
        folder.note(teacher=record)
    weights = build_model(teacher.config, weight_bits=weight_bits).weights
    sources = weight_sources(weights, sorted(folder.teacher.iterdir()), teacher.config, teacher.name)
    return {TEACHER + name: Source(replace(spec, name=TEACHER + name), read) for name, (spec, read) in sources.items()}
