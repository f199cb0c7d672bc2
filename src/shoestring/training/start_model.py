"""The model that a fine-tune began with, and what it writes for the run."""

import logging
from dataclasses import replace

from shoestring.data import OnProgress
from shoestring.data.sampling.batches import DATA, REPLAY
from shoestring.data.tokenizers.saved import run_tokenizer
from shoestring.data.tokenizers.tokenizer import Tokenizer
from shoestring.errors import InputError
from shoestring.inference.comparing import FEWEST_SLOTS
from shoestring.inference.loading import LoadedModel
from shoestring.kernels.device import CPU, using
from shoestring.models.peft.adapter import has_adapter
from shoestring.models.saved import ModelFiles, base_config, of_run
from shoestring.runs.folder import RunFolder
from shoestring.settings.growth.model_shape import ModelShape
from shoestring.settings.schema import Settings
from shoestring.synth.facts import find_synonyms, write_lessons
from shoestring.synth.replay import replay_sample, turns, write_answers
from shoestring.synth.stored import FILE, NOTHING, GeneratedData, SampleArrays, read_generated
from shoestring.synth.writer import Writer
from shoestring.system.uncached import checksum
from shoestring.training.setup.prepare import PreparedData
from shoestring.training.setup.run_setup import RunSetup
from shoestring.training.setup.table import table_notes

_DECIDING = ("objective", "replay", "augment", "decline", "batch", "seq", "seed", "system")
log = logging.getLogger(__name__)


def start_model(folder: RunFolder, tokenizer: Tokenizer | None = None) -> ModelFiles:
    """The base, with the adapter that the run goes on from; or for a branch, its parent's checkpoint.

    Give the run's tokenizer if it is loaded already, as a second copy may take 100 MB.
    """
    record = folder.record()
    tokenizer = tokenizer or run_tokenizer(folder)
    if record.origin.run:
        if not (files := sorted(folder.origin.glob("*.safetensors"))):
            raise InputError(
                f"{folder.path} does not have the weights that it began with.\nCopy its origin/ folder back."
            )
        model = of_run(folder, record.origin.step, files, tokenizer)
        shape = record.origin.shape
        return replace(model, config=model.config.with_shape(ModelShape.from_json(shape))) if shape else model
    if record.recipe.get("lora"):
        model = of_run(folder, 0, [], tokenizer)
        return model if has_adapter(model.files) else model.without_adapters
    return ModelFiles(folder.base_record().name, base_config(folder), tokenizer, folder.base_files())


def _write(setup: RunSetup, folder: RunFolder, data: PreparedData, progress: OnProgress) -> GeneratedData:
    config = setup.config
    seq = setup.job.seq
    model = start_model(folder, data.tokenizer)
    table = data.table() if config.augment else []
    notes = table_notes(setup, table) if table else {}
    synonyms = find_synonyms(model, table) if table else {}
    settings = Settings(memory=config.memory, base_bits=config.base_bits)
    with LoadedModel(model, settings, packs_from=0, slots=FEWEST_SLOTS, has_tokenized=True) as loaded:
        writer = Writer(loaded, progress)
        answers = write_answers(writer, data.some_prompts(), config) if config.replay else {}
        if table:
            lessons, replay, unseen = write_lessons(writer, table, notes, synonyms, answers, config, seq)
        else:
            lessons, unseen = [], []
            samples = (replay_sample(writer.chat, turns(prompt), ids) for prompt, ids in answers.items())
            replay = [sample for sample in samples if len(sample.ids_S) <= seq]
        replay = list(writer.with_top_tokens(replay))
    if config.replay and not replay:
        log.warning("Nothing is replayed, as no general prompt fits in the model's context.")
    return GeneratedData(SampleArrays.of(DATA, lessons), SampleArrays.of(REPLAY, replay), table, unseen, notes)


def _can_take_over(setup: RunSetup, folder: RunFolder, parent: RunFolder) -> bool:
    """Whether a branch goes on with its parent's lessons and replay."""
    before = parent.config()
    is_same = all(getattr(before, name) == getattr(setup.config, name) for name in _DECIDING)
    return is_same and parent.record().data_fingerprint == folder.record().data_fingerprint


def generated_data(setup: RunSetup, folder: RunFolder, data: PreparedData, progress: OnProgress) -> GeneratedData:
    """The run's lessons and replay, which are written now unless they are stored. The run must have started."""
    if not (setup.config.replay or setup.config.augment):
        return NOTHING
    if stored := read_generated(folder):
        return stored
    path = folder.path / FILE
    if folder.record().generated_checksum:
        log.warning("%s is missing or damaged, and is written again.", path)
    parent = None if setup.is_resumed else setup.earlier
    generated = read_generated(parent) if parent and _can_take_over(setup, folder, parent) else None
    with using(CPU):
        generated = generated or _write(setup, folder, data, progress)
    generated.write(path)
    folder.note(generated_checksum=checksum(path))
    return generated
