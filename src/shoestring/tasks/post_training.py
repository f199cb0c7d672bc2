"""What the tasks share that improve a trained chat model by preferences or rewards."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shoestring.data.chat.template import Chat
from shoestring.data.scan import Part
from shoestring.errors import InputError
from shoestring.settings.run_config import RunConfig
from shoestring.tasks.task import Epochs, Task, Tokenization

if TYPE_CHECKING:
    from shoestring.models.config import ModelConfig


class PostTraining(Task):
    settings: tuple[str, ...] = ("probe", "system", "replay", "replay_weight")
    epochs = Epochs(1, 50, 3)
    is_supervised = False

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:
        if model.is_encoder or (base and not base.generates):
            raise InputError(f"--objective {self.name} needs a model that writes text.\nGive another --model.")
        if not (base or config.from_):
            raise InputError(f"--objective {self.name} improves a trained model.\nName one with --model or --from.")

    def chat(self, part: Part, tokenization: Tokenization) -> Chat:
        if not part.is_chat:
            raise InputError(f"--objective {self.name} needs records, and the data has plain text.\nLeave it out.")
        return Chat(tokenization.tokenizer, tokenization.settings.system)
