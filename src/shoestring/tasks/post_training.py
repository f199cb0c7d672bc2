"""What the tasks share that improve a trained chat model by preferences or rewards."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from shoestring.data.chat.template import Chat
from shoestring.data.sampling.token_files import Preprocessor
from shoestring.data.scan import Part
from shoestring.errors import InputError
from shoestring.settings.run_config import RunConfig
from shoestring.settings.schema import Settings
from shoestring.tasks.task import Epochs, Task, Tokenization

if TYPE_CHECKING:
    from shoestring.models.config import ModelConfig


class PostTraining(Task):
    settings: tuple[str, ...] = ("probe", "system")
    epochs = Epochs(1, 50, 3)
    is_supervised = False

    def check(self, config: RunConfig, model: ModelConfig, base: ModelConfig | None) -> None:
        if model.is_encoder or (base and not base.generates):
            raise InputError(f"--objective {self.name} needs a model that writes text.\nGive another --model.")
        if not (base or config.from_):
            raise InputError(f"--objective {self.name} improves a trained model.\nName one with --model or --from.")

    def preprocessor(self, part: Part, tokenization: Tokenization) -> Preprocessor:
        tokenizer, settings, seq, *_ = tokenization
        if not part.is_chat:
            raise InputError(f"--objective {self.name} needs records, and the data has plain text.\nLeave it out.")
        return self.chat_preprocessor(Chat(tokenizer, settings.system), settings, seq)

    @abstractmethod
    def chat_preprocessor(self, chat: Chat, settings: Settings, seq: int) -> Preprocessor: ...
