"""Passes in which every sequence is past its prompt, replayed from a graph."""

from torch import Tensor

from shoestring.engine.runner import ModelRunner
from shoestring.kernels.graph import Graph
from shoestring.kernels.library import is_native
from shoestring.models.stage import Context

_WIDEST_REPLAYED = 1024  # in a wider model, filling a pass up costs more than the Python


def can_replay(runner: ModelRunner) -> bool:
    return is_native() and not runner.plan.on_disk and not (runner.model.whole_body or runner.model.state_bytes)


def is_worth_replaying(runner: ModelRunner) -> bool:
    """For a batch. Only with packed weights does filling a pass up change no bit."""
    return can_replay(runner) and runner.model.is_packed and runner.model.width <= _WIDEST_REPLAYED


class DecodeGraph:
    """The weights and the cache must stay as and where they are. A pass of another size replaces the graph."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        # Each with its hidden states and positions. That of a single token is kept apart from the other.
        self._recorded: dict[bool, tuple[Graph, Tensor, Tensor]] = {}

    def logits(self, ids_T: Tensor, context: Context) -> Tensor:
        """Valid until the next call. The embedding stays out of the graph, as it looks at its ids."""
        runner = self._runner
        x_TD = runner.run_stages(runner.body[:1], ids_T, context)
        kind = len(x_TD) == 1
        if kind not in self._recorded or len(self._recorded[kind][1]) != len(x_TD):
            self._recorded.pop(kind, None)  # its memory goes first
            rest = range(runner.body.start + 1, runner.body.stop + 1)
            self._recorded[kind] = Graph(lambda: runner.run_stages(rest, x_TD, context)), x_TD, context.positions_T
        else:
            graph, recorded_TD, positions_T = self._recorded[kind]
            recorded_TD.copy_(x_TD)
            positions_T.copy_(context.positions_T)
            graph.replay()
        return self._recorded[kind][0].output
