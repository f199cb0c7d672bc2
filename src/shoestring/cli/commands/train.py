"""`train` and `resume`."""

import shlex
import sys
import time

from shoestring.cli.arguments import Config, RunPath
from shoestring.cli.flags import Data, takes_settings
from shoestring.display.console import say
from shoestring.display.progress import Display, described_scores
from shoestring.runs.config_file import gather
from shoestring.runs.folder import RunFolder
from shoestring.runs.status import read_status
from shoestring.settings.schema import EXECUTION, FLAGS, LENGTHS, Settings
from shoestring.tasks import task_named


def _run(settings: Settings, began: float) -> int:
    from shoestring.training.comparison import can_compare
    from shoestring.training.entry import run_training

    with Display() as display:
        result, has_led = run_training(settings, display, began)
    if not has_led:
        return 75 if result.state == "stopped" else 0
    run = shlex.quote(str(result.out))
    if result.state == "stopped":
        say(f"Stopped at step {result.step}. Continue with: shoestring resume {run}")
        return 75
    record = RunFolder(result.out).record()
    score = ""
    if result.val_loss is not None:
        score = ": " + described_scores(read_status(RunFolder(result.out)), record.validates_on_taught, ", ")
    if result.model_step != result.step:
        say(f"Validation was best at step {result.model_step}, so that is the model. For the last: --checkpoint last")
    task = task_named(record.recipe["objective"])
    say("Try it: shoestring " + task.next_command(run, chats=bool(record.tokenizer_config.get("chat_template"))))
    if can_compare(RunFolder(result.out)):
        say(f"Curves, and the answers before and after, on one page: shoestring report {run}")
    is_adapter = (result.out / "model" / "adapter_config.json").exists()
    if is_adapter:
        say(f"For llama.cpp or Ollama: shoestring export {run} --format gguf --out model.gguf")
    if record.overlong_remark:
        say(f"{record.overlong_remark}.")
    shipped = "adapter" if is_adapter else "model"
    say(f"Finished at step {result.step}{score}. The {shipped} is in {result.out / 'model'}.", sys.stdout)
    return 0


@takes_settings(FLAGS)
def train(*data: Data, config: Config = None, **settings: object) -> int:
    r"""Train or fine-tune a model, or continue the run in --out.

    For example:
      shoestring train faq.csv --out runs/faq --lora 16 \
        --model HuggingFaceTB/SmolLM2-360M-Instruct
    """
    return _run(gather({"data": data or None} | settings, config), time.monotonic())


@takes_settings([name for name in (*LENGTHS, *EXECUTION, "reward") if name != "out"])
def resume(run: RunPath, /, **settings: object) -> int:
    """Continue a run with its own settings. A finished run can be given more steps."""
    began = time.monotonic()  # loading torch counts
    given = Settings.parse(settings)
    from shoestring.training.entry import settings_to_resume

    return _run(settings_to_resume(run, given), began)
