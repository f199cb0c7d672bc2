"""A table of facts as samples: each fact in many wordings, declined questions, and general prompts with like noise."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from shoestring.data.chat.template import Chat
from shoestring.data.facts import declines, unseen
from shoestring.data.facts.keywords import Keywords
from shoestring.data.facts.lessons import DECLINE_SHARE, Lesson, deciding_lengths, make_lessons
from shoestring.data.facts.notes import Note, Notes, facts_of, with_peoples_share
from shoestring.data.facts.synonyms import embedding_neighbours
from shoestring.data.facts.table import Row
from shoestring.data.facts.words import split_words
from shoestring.data.readers.records import Conversation
from shoestring.data.sampling.batches import DATA, IGNORED, REPLAY, Batch, Sample
from shoestring.data.sampling.dataset import DataInfo
from shoestring.export.tensors import Tensors
from shoestring.models.config import ModelConfig
from shoestring.models.saved import ModelFiles
from shoestring.settings.run_config import RunConfig
from shoestring.settings.units import counted
from shoestring.store.tensor_files import TILE_BYTES
from shoestring.synth.replay import replay_sample, turns
from shoestring.synth.writer import Writer

_WRITTEN_QUESTIONS = 256
_REPLAY_BYTES = 6000  # of a replayed prompt, with the top tokens of its answer
_MOST_WORDS = 24_000  # the commonest of the vocabulary
_MOST_WIDTH = 576  # wider embeddings are projected to this
log = logging.getLogger(__name__)


def lesson_bytes(config: RunConfig, data: DataInfo) -> int:
    """About the memory that a run's stored lessons and their replay take. Making them takes three times that."""
    lessons = (config.augment or 0) * data.samples if data.facts else 0
    return round(lessons * (8 * data.mean_length + _REPLAY_BYTES * (config.replay or 0)))


def synonym_bytes(model: ModelConfig) -> int:
    """The memory that `find_synonyms` takes."""
    tiles = min(3 * TILE_BYTES, 12 * model.shape.vocab * model.shape.width)
    return 5 * min(model.shape.vocab, _MOST_WORDS) * min(model.shape.width, _MOST_WIDTH) + tiles


def find_synonyms(model: ModelFiles, table: Sequence[Row]) -> dict[str, list[str]]:
    """The neighbours of the table's words in the model's own embedding."""
    tokenizer = model.tokenizer
    texts = ((index, tokenizer.decode([index])) for index in range(tokenizer.size))
    words = [(index, text[1:]) for index, text in texts if text[:1] == " " and text[1:].isalpha() and len(text) > 3]
    words = [(index, word) for index, word in words if word.islower()][:_MOST_WORDS]
    tensors = Tensors(model)
    embedding = next((w for w in tensors.weights if w.role == "embedding" and w.spec.shape[0] >= tokenizer.size), None)
    if embedding is None or not words:
        return {}
    ids = np.array([index for index, _ in words])
    width = embedding.spec.shape[1]
    projection = (
        np.random.default_rng(0).standard_normal((width, _MOST_WIDTH), np.float32) if width > _MOST_WIDTH else None
    )
    vectors = np.empty((len(ids), min(width, _MOST_WIDTH)), np.float32)
    start = 0
    for block in tensors.blocks(embedding):
        inside = (ids >= start) & (ids < start + len(block))
        rows = block.numpy()[ids[inside] - start]
        vectors[inside] = rows if projection is None else rows @ projection
        start += len(block)
    wanted = [word for row in table for word in split_words(" ".join(row))]
    return embedding_neighbours(wanted, [word for _, word in words], vectors)


def _taught(chat: Chat, prompt: str, answer: str, earlier: Sequence[Row] = (), tokens: int | None = None) -> Sample:
    """With only the first `tokens` of the answer."""
    conversation = Conversation([*turns(prompt, earlier), {"role": "assistant", "content": answer}])
    *_, (ids, loss_mask) = chat.examples(conversation, 2**30)
    stop = loss_mask.index(True) + tokens if tokens else len(ids)
    return Sample(np.array(ids[:stop][:-1]), np.where(loss_mask[1:stop], ids[1:stop], IGNORED))


def write_lessons(
    writer: Writer,
    table: Sequence[Row],
    notes: Notes,
    synonyms: Mapping[str, list[str]],
    replayed: Mapping[str, list[int]],
    config: RunConfig,
    seq: int,
) -> tuple[list[Sample], list[Sample], list[Row]]:
    """Return the lessons, the replay, and the wordings to test with. No sample is longer than `seq`."""
    assert config.augment
    chat = writer.chat
    near = [question for question, _ in table if notes.get(question.strip(), Note()).is_unanswered]
    facts, test_rows = unseen.hold_out_questions(facts_of(table, notes), config.seed, notes)
    if test_rows:
        log.info("Holding out %s to score by. Their facts are taught.", counted(len(test_rows), "wording"))
    facts = [with_peoples_share(fact, notes) for fact in facts]
    keywords = Keywords(facts, synonyms)
    count = min(_WRITTEN_QUESTIONS, config.augment * len(facts))
    lists = declines.list_prompts(facts, count, config.seed)
    written = declines.clean_questions(writer.continue_texts("Writing questions on the subject", lists, config.seed))
    replay_share = config.replayed / (config.batch + config.replayed)
    lessons = make_lessons(
        keywords,
        written,
        [(prompt, prompt) for prompt in replayed],  # the answer only names the prompt before its noise
        wordings=config.augment,
        decline=config.decline or "",
        decline_share=DECLINE_SHARE * (1 - replay_share) if config.decline else 0,
        replay_share=replay_share,
        seed=config.seed,
        near=near,
    )
    if not test_rows:
        prompts = unseen.paraphrase_prompts(facts, config.seed)[:count]
        texts = writer.continue_texts("Writing wordings to test with", [each.text for each in prompts], config.seed)
        trained = [*(lesson.prompt for lesson in lessons), *(question for question, _ in table)]
        test_rows = unseen.unseen_rows(prompts, texts, keywords, trained)

    answers = list(dict.fromkeys(lesson.answer for lesson in lessons if lesson.source != "replay"))
    targets = [Batch([_taught(chat, facts[0].questions[0], answer)]).targets.tolist() for answer in answers]
    deciding = dict(zip(answers, deciding_lengths(targets), strict=True))

    def as_sample(lesson: Lesson) -> Sample:
        if lesson.source == "replay":
            sample = replay_sample(chat, turns(lesson.prompt, lesson.earlier), replayed[lesson.answer])
        else:
            tokens = None if lesson.is_whole else deciding[lesson.answer]
            sample = _taught(chat, lesson.prompt, lesson.answer, lesson.earlier, tokens)
        return as_sample(lesson._replace(earlier=())) if lesson.earlier and len(sample.ids_S) > seq else sample

    samples = Batch(sample for sample in map(as_sample, lessons) if len(sample.ids_S) <= seq)
    return list(samples.of_source(DATA)), list(samples.of_source(REPLAY)), test_rows
