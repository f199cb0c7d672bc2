"""Finds out how a transformers model can be run in stages, by trying it on stand-in weights.

The reference is the whole model in transformers' own code, one sample at a time. A stage is accepted only if it gives
the reference's hidden states, on samples of unequal length. Layers that hand each other more than their hidden states
fail by themselves, and so end up in one stage. The same test decides whether a layer can be run by our own stages.
Shapes: T = tokens, D = width.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from shoestring.kernels.mixers.cached_attention import pages_for
from shoestring.models.hf.call import HEAD, NOWHERE, TOKENS, Call, CannotRun, Trace
from shoestring.models.hf.fusing import Fused, FusedNorm, family_of, proposals
from shoestring.models.hf.layers import routers
from shoestring.models.hf.rows import BatchLayout, rows_of
from shoestring.models.hf.skeleton import ReadsMatrix, Skeleton, without_numbers
from shoestring.models.hf.spans import Result, Span, Tokens, by_token, run_span
from shoestring.models.hf.trial import measuring
from shoestring.models.hf.trial.stand_ins import StandInParts, StandIns
from shoestring.models.kv_cache import KVCache
from shoestring.models.load_balancing import Balancing
from shoestring.models.stage import Context

_LENGTHS = (7, 13, 5)  # of the samples
_TOLERANCE = 5e-5  # of the largest value
_DERIVED_BUFFERS = ("position_ids", "token_type_ids", "bias", "mask")  # integers that follow from the config
_SMALL_LOGIT = 2.0**-10
_LARGE_LOGIT = 2.0**20


class Unstageable(Exception):
    """Its message completes "Shoestring cannot run this model: ..."."""


class HeadForm(NamedTuple):
    """The logits are cap tanh(scale (x W^T + bias) / cap)."""

    matrix: str
    bias: str | None
    scale: float = 1.0
    cap: float | None = None


class CacheForm(NamedTuple):
    is_ours: bool  # then many sequences can be written at once
    is_usable: bool  # if transformers' is not, each new token computes the whole sequence again
    bytes_per_token: int
    state_bytes: int = 0  # for a sequence, whatever its length


@dataclass(frozen=True)
class Staging:
    skeleton: Skeleton
    spans: tuple[Span, ...]
    widths: tuple[int, ...]  # of their outputs
    whole: Span  # from the tokens to the head
    head: HeadForm
    cache: CacheForm
    has_dropout: bool
    balancing: Balancing | None
    fused: Mapping[Span, Fused]  # stages of our own that compute the same


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    """A model's code may fail in any way on what it was not written for."""
    try:
        yield
    except ReadsMatrix:
        raise
    except Exception:
        pass


def _tensors_in(thing: object, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(thing, Tensor):
        yield thing
    elif depth:
        members = getattr(thing, "__dict__", thing)
        for member in members.values() if isinstance(members, dict) else members if isinstance(members, list) else ():
            yield from _tensors_in(member, depth - 1)


def new_cache(skeleton: Skeleton) -> dict[str, Any]:
    """The model's arguments for transformers' own cache."""
    return {str(skeleton.cache_argument): DynamicCache(config=skeleton.model.config), "use_cache": True}


def continue_with(skeleton: Skeleton, call: Call, ids_T: Tensor, cache: dict[str, Any]) -> Tensor:
    """The head's input for more tokens of the sequence that transformers' cache has."""
    call.continues = bool(cache)
    mask: dict[str, Any] = {"attention_mask": None} if cache else {}
    return by_token(skeleton.run(call, ids_T, **cache, **mask), call.rows, HEAD)


class _Trial:
    def __init__(self, skeleton: Skeleton, vocab: int) -> None:
        self._skeleton = skeleton
        self._values = StandIns(skeleton)
        usable = torch.tensor([index for index in range(3, min(vocab, 200)) if index != skeleton.pad_id])
        ids_T = usable[torch.randint(len(usable), (sum(_LENGTHS),), generator=torch.Generator().manual_seed(0))]
        self._samples = ids_T.split(_LENGTHS)
        self._tokens = Tokens(ids_T, torch.cat([torch.arange(length) for length in _LENGTHS]), max(_LENGTHS))
        self._states: dict[int, Tensor] = {TOKENS: ids_T}  # the reference's, by cut
        self._shapes: dict[int, tuple[int, ...]] = {TOKENS: ()}
        self._uses: list[tuple[int, str]] = []
        self._called: list[str] = []
        self._extras: tuple[str, ...] = ()  # that the last stage needed

    def _call(self, length: int, layout: BatchLayout = BatchLayout.SINGLE, **options: Any) -> Call:
        return Call(self._values, next(rows_of(torch.arange(length), layout)), **options)

    def _traced(self, ids_T: Tensor, logits_in_place: float | None = None) -> tuple[Trace, Tensor]:
        trace = Trace(logits_in_place=logits_in_place)
        output = self._skeleton.run(self._call(len(ids_T), stop=NOWHERE, trace=trace), ids_T)
        return trace, output.logits

    def trace(self) -> HeadForm:
        skeleton = self._skeleton
        modules = list(skeleton.model.modules())
        traces, logits = zip(*map(self._traced, self._samples), strict=True)
        first = traces[0]
        if first.last_product is None:
            raise Unstageable("it has no matrix that makes its logits")
        if modules != list(skeleton.model.modules()) or self._values.were_changed:
            raise Unstageable("it changes its own layers or weights as it runs")
        if any(trace.layers != first.layers for trace in traces):
            raise Unstageable("which of its layers run depends on the text")
        if unknown := [name for name in skeleton.integer_buffers if not name.endswith(_DERIVED_BUFFERS)]:
            raise Unstageable(f"it has a table of integers, {min(unknown)}")
        skeleton.head = first.last_product[0]
        skeleton.tuple_sizes = first.tuple_sizes
        skeleton.token_wise = set.intersection(*(trace.token_wise for trace in traces))
        self._called = first.layers
        for trace in traces:
            assert trace.last_product
            trace.hidden_states[HEAD] = trace.last_product[2]
            self._uses += trace.uses[: trace.uses_before_it]
        for cut in first.hidden_states:
            with contextlib.suppress(CannotRun):
                pairs = zip(traces, rows_of(self._tokens.positions_T, BatchLayout.SINGLE), strict=True)
                self._states[cut] = torch.cat([by_token(trace.hidden_states[cut], rows, cut) for trace, rows in pairs])
                self._shapes[cut] = tuple(first.hidden_states[cut].shape[2:])
        if HEAD not in self._states:
            raise Unstageable("its head does not take one vector for each token")
        if not self._states[HEAD].isfinite().all():
            raise Unstageable("it gives NaN on made-up weights")
        head = self._head_form(first, logits[0])
        self._uses = [(cut, name) for cut, name in self._uses if name != head.bias]
        return head

    def _head_form(self, trace: Trace, logits: Tensor) -> HeadForm:
        assert trace.last_product
        matrix, bias, _, products = trace.last_product
        later = [name for _, name in trace.uses[trace.uses_before_it + 1 :]]
        if bias is None and len(later) == 1 and self._skeleton.described[later[0]].shape == products.shape[-1:]:
            head = HeadForm(matrix, later[0])
            products = products + self._values.parameter(later[0])
        else:
            small, large = (float(self._traced(self._samples[0][:2], z)[1].max()) for z in (_SMALL_LOGIT, _LARGE_LOGIT))
            scale = round(small / _SMALL_LOGIT, 7)
            cap = large if large < scale * _LARGE_LOGIT / 2 else None
            head = HeadForm(matrix, None if bias is None else trace.parameter_names.get(id(bias)), scale, cap)
            products = cap * torch.tanh(products * scale / cap) if cap else products * scale
        if logits.ndim < products.ndim:  # a decoder's classifier
            products = products[:, -1]
        if not _is_close(products, logits) or (bias is not None and not head.bias) or (head.bias and head.scale != 1):
            raise Unstageable("its logits are more than a product, a scale and a cap")
        return head

    def require_causal(self) -> None:
        ids_T = self._samples[0][:-2]
        call = self._call(len(ids_T))
        if not _is_close(continue_with(self._skeleton, call, ids_T, {}), self._states[HEAD][: len(ids_T)]):
            raise Unstageable("on made-up weights, its tokens see the ones that they are to predict")

    def _used(self, start: int, stop: int) -> Iterator[str]:
        """With all that its layers hold, as another text may be sent to other experts."""
        layers = tuple(f"{name}." for name in self._called[max(start, 0) : stop])
        described = self._skeleton.described
        used = dict.fromkeys(name for cut, name in self._uses if start <= cut < stop)
        held = [name for name in described if name.startswith(layers) and (name in used or ".experts." in name)]
        return iter(dict.fromkeys([*(name for name in used if not name.startswith(layers)), *held]))

    def _run(self, span: Span, tokens: Tokens | None = None) -> tuple[Span, Result] | None:
        """If it gives the reference's result."""
        x = self._states[span.start].clone()
        with _trying():
            result = run_span(self._skeleton, span, self._values, x, tokens or self._tokens)
            if _is_close(result.y, self._states[span.stop]):
                attends_only = span.layout is BatchLayout.PACKED and not result.recurs
                span = replace(span, overwrites_input=result.overwrote_input, attends_only=attends_only)
                return replace(span, heads=tuple(result.attention)), result
        return None

    def _fastest(self, start: int, stop: int, extras: Iterable[str]) -> Span | None:
        weights = tuple(dict.fromkeys([*extras, *self._used(start, stop)]))
        for layout in BatchLayout if weights else ():
            if found := self._run(Span(start, stop, layout, weights, self._shapes[start])):
                return found[0]
        return None

    def _span(self, start: int, stop: int) -> Span | None:
        """A layer may also need what the model computes before the first, such as relative positions."""
        for extras in dict.fromkeys([(), self._extras]):
            if span := self._fastest(start, stop, extras):
                return span
        extras = tuple(self._used(TOKENS, 0))
        if start == TOKENS or not any(self._used(start, stop)) or not (span := self._fastest(start, stop, extras)):
            return None
        own = set(self._used(start, stop))
        for name in (name for name in extras if name not in own):
            if found := self._run(replace(span, weights=tuple(each for each in span.weights if each != name))):
                span = found[0]
        self._extras = tuple(name for name in extras if name in span.weights)
        return span

    def spans(self) -> list[Span]:
        spans: list[Span] = []
        for stop in sorted(self._states)[1:]:
            start = spans[-1].stop if spans else TOKENS
            while (span := self._span(start, stop)) is None:
                if not spans:
                    raise Unstageable("it gives another result each time")
                start = spans.pop().start
            spans.append(span)
        return spans

    def whole(self, spans: list[Span], *, drops: bool = False) -> tuple[Span, Result] | None:
        layouts = list(BatchLayout)
        layout = max((span.layout for span in spans), key=layouts.index)
        weights = tuple(dict.fromkeys(name for span in spans for name in span.weights))
        return self._run(Span(TOKENS, HEAD, layout, weights), replace(self._tokens, drops=drops))

    def _is_exact(self, fused: Fused, span: Span, scale: float) -> bool:
        """A layer is judged by what it adds to its input, which may be much the smaller."""
        parts = StandInParts(self._skeleton, self._values)
        stages = fused.stages(self._skeleton, parts)
        if {weight.spec.name for stage in stages for weight in stage.weights} != set(span.weights):
            return False
        x = y = self._states[span.start]
        for stage in stages:
            y = stage(y, Context(parts, self._tokens.positions_T, self._tokens.seq))
        expected = self._states[span.stop]
        return _is_close(y, scale * expected) if span.stop == HEAD else _is_close(y - x, expected - x)

    def _proposals(self, span: Span, scale: float) -> Iterator[Fused]:
        if span.start == TOKENS or not (family := family_of(self._skeleton, self._called[-1])):
            return
        if span.start == len(self._called):
            yield FusedNorm(span.weights[0].rpartition(".")[0], family, scale)
        elif span.stop == span.start + 1 and span.layout is BatchLayout.PACKED:
            yield from proposals(self._skeleton, self._called[span.start], next(iter(span.heads), None))

    def fused(self, spans: list[Span], scale: float) -> dict[Span, Fused]:
        found = {}
        for span in spans:
            with _trying():  # a layer may lack a part that its family usually has
                found[span] = next(each for each in self._proposals(span, scale) if self._is_exact(each, span, scale))
        return found

    def widths(self, spans: list[Span]) -> tuple[int, ...]:
        return tuple(self._states[span.stop].shape[1] for span in spans)

    def _state_bytes(self, whole: Span) -> int | None:
        """Those of a sequence in our cache, if the samples come out right when they take turns in it."""
        seq = max(_LENGTHS)
        pages = torch.arange(len(_LENGTHS) * pages_for(seq)).view(len(_LENGTHS), -1)
        cache = KVCache(len(_LENGTHS), seq, pages.numel(), sum(_LENGTHS))
        for slot, own in enumerate(pages.tolist()):
            cache.assign(slot, own)
        slots_T = torch.arange(len(_LENGTHS)).repeat_interleave(torch.tensor(_LENGTHS))
        ids_T, positions_T = self._tokens.ids_T, self._tokens.positions_T
        found_TD = torch.empty_like(self._states[HEAD])
        with _trying():
            for start, stop in itertools.pairwise([0, 2, 3, seq - 1, seq]):
                now_T = (positions_T >= start) & (positions_T < stop)
                cache.expect(slots_T[now_T].tolist())
                tokens = Tokens(ids_T[now_T], positions_T[now_T], seq, cache)
                found_TD[now_T] = run_span(self._skeleton, whole, self._values, tokens.ids_T, tokens).y
            if _is_close(found_TD, self._states[HEAD]):
                return cache.state_bytes
        return None

    def cache_form(self, whole: Span, result: Result) -> CacheForm:
        bytes_per_token = sum(8 * heads.kv * heads.size for heads in result.attention)
        if whole.attends_only and result.attention:
            return CacheForm(True, True, bytes_per_token)
        if whole.layout is BatchLayout.PACKED and result.recurs and (state_bytes := self._state_bytes(whole)):
            return CacheForm(True, True, bytes_per_token, state_bytes)
        with _trying():
            cache = new_cache(self._skeleton)
            parts = self._samples[1].split([2, 1, 9, 1])
            layout = BatchLayout.PADDED if whole.layout is BatchLayout.PACKED else whole.layout
            outputs = []
            sizes = []
            for ids_T in parts:
                outputs.append(continue_with(self._skeleton, self._call(len(ids_T), layout), ids_T, cache))
                sizes.append(sum(tensor.nbytes for tensor in _tensors_in(cache[str(self._skeleton.cache_argument)])))
            if _is_close(torch.cat(outputs), self._states[HEAD].split(_LENGTHS)[1]):
                return CacheForm(False, True, max(0, sizes[1] - sizes[0]), sizes[0])
        return CacheForm(False, False, 0)

    def balancing(self) -> Balancing | None:
        skeleton = self._skeleton
        if (balancing := routers.listen(skeleton.model)) is None:
            return None
        ids_T = self._samples[1]
        with _trying():
            call = self._call(len(ids_T), stop=NOWHERE)
            expected = skeleton.run(call, ids_T, output_router_logits=True).aux_loss
            balance = balancing.begin()
            for logits in call.router_logits:
                balance.add(logits.view(len(ids_T), -1))
            if _is_close(torch.tensor(balance.loss / balancing.coefficient), expected.cpu()):
                return balancing
        raise Unstageable("output_router_logits asks for a loss that is not the usual load-balancing one")


def _require_backward(skeleton: Skeleton, spans: list[Span]) -> None:
    """Of one stage of each size."""
    for span in {len(span.weights): span for span in spans}.values():
        try:
            measuring.measure(skeleton, span, _LENGTHS[0], trains_all=False, drops=False)
        except (AssertionError, RuntimeError) as error:
            raise Unstageable("its backward pass fails") from error


def _staging(skeleton: Skeleton, vocab: int, *, is_causal: bool) -> Staging:
    trial = _Trial(skeleton, vocab)
    balancing = trial.balancing()
    head = trial.trace()
    if is_causal:
        trial.require_causal()
    spans = trial.spans()
    if (found := trial.whole(spans)) is None:
        raise Unstageable("its stages do not add up to the whole model")
    whole, result = found
    _require_backward(skeleton, spans)
    in_training = None
    with contextlib.suppress(ReadsMatrix):
        in_training = trial.whole(spans, drops=True) if skeleton.dropping_modules else None
    cache = trial.cache_form(whole, result) if is_causal else CacheForm(False, False, 0)
    has_dropout = bool(in_training and in_training[1].drops)
    fused = trial.fused(spans, head.scale)
    return Staging(skeleton, tuple(spans), trial.widths(spans), whole, head, cache, has_dropout, balancing, fused)


@torch.no_grad()
def find_staging(
    model_class: type[PreTrainedModel], make_config: Callable[[], Any], context: int, *, is_causal: bool
) -> Staging:
    """`make_config` gives a new config at each call, as a model may change its own."""
    whole: set[str] = set()
    while True:
        config = make_config()
        try:
            skeleton = Skeleton(model_class, config, context, whole)
            return _staging(skeleton, config.get_text_config().vocab_size, is_causal=is_causal)
        except ReadsMatrix as reads:
            whole.add(without_numbers(reads.name))
        except Unstageable:
            raise
        except ImportError as error:
            needed = " ".join(str(error).split()).partition(" Please note")[0]
            raise Unstageable(needed.rstrip(".")) from error
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise Unstageable(f"transformers fails on text alone ({type(error).__name__}: {reason})") from error
