"""Step 2: the models that suit the data, each with its plan, and the start of a run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flask

from shoestring.randomness import derive_seed
from shoestring.ui.advanced import read_fields
from shoestring.ui.budget import budget_choices, memory_setting
from shoestring.ui.catalog import Kind, Suggestion, ollama_models
from shoestring.ui.jobs import Job, as_command, as_flags
from shoestring.ui.pages.context import Reply, find_dataset, go_to, playground, workspace
from shoestring.ui.preview import Preview, preview_job, read_preview, reading_choices
from shoestring.ui.runs import Run
from shoestring.ui.workspace import safe_name

routes = flask.Blueprint("model", __name__, url_prefix="/data/<name>/model")
_READING_S = 120  # only data that step 1 has not read yet is waited for
_LORA = "16"
_TEST_SHARE = "0.2"  # of data that would otherwise have no test
_ENOUGH_TO_SHARE = 100  # records
_MOST_LISTED = 3  # of Ollama's models, and of earlier runs. The rest are offered as their names are typed.


@dataclass(frozen=True)
class Estimate:
    plan: dict[str, Any] | None = None  # as `plan --json` prints it
    error: str = ""
    activity: str = ""  # until it has either


class Form:
    """All that was chosen is in the address, or in the form that was sent."""

    def __init__(self, source: Path, preview: Preview, typed: Mapping[str, str]) -> None:
        self.source = source
        self.kind = preview.kind
        self.typed = typed
        self.defaults = {"lora": _LORA} if self.kind.tunes_a_chat_model else {}
        if preview.has_no_test and not preview.is_facts and preview.records >= _ENOUGH_TO_SHARE:
            self.defaults["hold_out"] = _TEST_SHARE
        self.fields = read_fields(typed, self.defaults)
        self.choice = typed.get("model", self.kind.models[0].model)
        self.other = typed.get("other", "").strip()
        self.model = self.other if self.choice == "other" else self.choice
        self._reading = preview.settings

    @property
    def is_valid(self) -> bool:
        return not any(field.error for field in self.fields)

    @property
    def hold_out(self) -> float | None:
        return next((float(each.value) for each in self.fields if each.name == "hold_out" and each.is_set), None)

    def arguments(self, model: str, out: Path | None = None) -> list[str]:
        advanced = {field.name: field.setting for field in self.fields if field.value}
        settings = {"model": model, **self._reading, **advanced, "memory": memory_setting(self.typed), "out": out}
        return [str(self.source), *as_flags(settings)]


def _earlier_runs(kind: Kind) -> list[Suggestion]:
    runs = (Run(workspace(), name) for name in workspace().run_names())
    return [
        Suggestion(str(run.path), run.name, f"Your earlier run, from {run.model}.")
        for run in runs
        if run.phase == "finished" and (run.kind == kind or (run.writes_text and kind.tunes_a_chat_model))
    ]


def _estimate(job: Job) -> Estimate:
    state = job.state
    if state == "done":
        line = next(line for line in reversed(job.log.splitlines()) if line.startswith("{"))
        return Estimate(json.loads(line))
    return Estimate(error=job.error) if state == "failed" else Estimate(activity=job.activity)


def _estimates(form: Form, models: list[str]) -> dict[str, Estimate]:
    """One plan is made at a time, since each times the machine. A later look at the page starts the next."""
    is_busy = workspace().busy_with() is not None  # a plan that was timed beside a run is made again after it
    stamp = form.source.stat().st_mtime_ns
    commands = {model: ["plan", *form.arguments(model), "--json"] for model in models}
    jobs = {model: workspace().job("plan", f"{derive_seed(commands[model], stamp, is_busy):016x}") for model in models}
    missing = [model for model, job in jobs.items() if job.state not in ("done", "failed")]
    wanted = form.model if form.model in missing else next(iter(missing), None)
    for job in workspace().jobs("plan"):
        if wanted is None or job.folder != jobs[wanted].folder:
            job.stop()
    if wanted:
        jobs[wanted].start(commands[wanted])
    return {model: _estimate(job) for model, job in jobs.items()}


def _forget_plans(*, only_failed: bool) -> None:
    for job in workspace().jobs("plan"):
        if not only_failed or job.state == "failed":
            job.remove()


def _form(name: str, typed: Mapping[str, str]) -> Form:
    dataset = find_dataset(name)
    source = dataset.pairs if "pairs" in typed and dataset.pairs.exists() else dataset.source
    job = preview_job(workspace(), dataset, source, reading_choices(typed))
    job.wait(_READING_S)
    preview = read_preview(job)
    if preview is None or preview.error or not preview.kind.models:
        if source == dataset.pairs and preview:
            flask.abort(flask.make_response(flask.render_template("error.html", error=preview.error), 400))
        flask.abort(go_to("data.show", name=name, **reading_choices(typed)))
    return Form(source, preview, typed)


def _page(name: str, form: Form, errors: Mapping[str, str]) -> str:
    in_ollama = ollama_models() if form.kind.tunes_a_chat_model else []
    earlier = _earlier_runs(form.kind)
    listed = [*form.kind.models, *in_ollama[:_MOST_LISTED], *earlier[:_MOST_LISTED]]
    if form.choice != "other" and not any(each.model == form.choice for each in listed):
        listed.append(Suggestion(form.choice, Path(form.choice).name, ""))
    models = [each.model for each in listed] + ([form.other] if form.other else [])
    run_name = form.typed.get("run") or workspace().free_name(name)
    return flask.render_template(
        "model.html",
        dataset=find_dataset(name),
        choices=reading_choices(form.typed),
        form=form,
        listed=listed,
        others=[each.model for each in in_ollama[_MOST_LISTED:] + earlier[_MOST_LISTED:]],
        estimates=_estimates(form, models) if form.is_valid else {},
        budgets=budget_choices(),
        run_name=run_name,
        busy_with=workspace().busy_with(),
        command=as_command(["train", *form.arguments(form.model or "MODEL", workspace().root / run_name)]),
        errors=errors,
    )


@routes.get("")
def show(name: str) -> str:
    if "X-Refresh" not in flask.request.headers:  # a reload tries again, as the network may be back
        _forget_plans(only_failed=True)
    return _page(name, _form(name, flask.request.args), {})


def _name_error(name: str) -> str:
    if name != safe_name(name) or not name:
        return f"that cannot be the name of a folder.\nTry {safe_name(name) or 'my-model'}."
    return f"there is already a {name}.\nTry {workspace().free_name(name)}." if workspace().is_taken(name) else ""


@routes.post("")
def start(name: str) -> Reply:
    form = _form(name, flask.request.form)
    run_name = "-".join(form.typed.get("run", "").split())
    errors = {"run": _name_error(run_name), "other": "" if form.model else "no model is named.\nType its name."}
    if any(errors.values()) or not form.is_valid:
        return _page(name, form, errors), 400
    _forget_plans(only_failed=False)  # a run changes what is downloaded
    playground().close()
    query = {key: value for key, value in form.typed.items() if value or key in form.defaults}
    arguments = ["train", *form.arguments(form.model, workspace().root / run_name)]
    workspace().job("train", run_name).start(arguments, queue=workspace().root, origin={"name": name, "query": query})
    return go_to("train.show", name=run_name)
