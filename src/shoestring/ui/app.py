"""The Flask application: the steps' routes behind the guard."""

import os
from pathlib import Path
from typing import Any

import flask
from werkzeug.exceptions import HTTPException

from shoestring.display.views import SHARED_STYLES, configure
from shoestring.errors import ShoestringError
from shoestring.settings.units import format_size
from shoestring.system.files import remedy
from shoestring.ui.budget import PAGE_MB
from shoestring.ui.guard import HEADERS, Guard
from shoestring.ui.pages import answers, corrections, data, export, home, model, pairs, results, train
from shoestring.ui.playground import Playground
from shoestring.ui.workspace import UPLOAD_LIMIT, Workspace

_PAGES = (home, data, pairs, model, train, results, corrections, answers, export)
_HTTP_ERRORS = {
    404: "there is nothing at this address.\nIt may have been deleted or renamed.",
    413: f"that is more than the {format_size(UPLOAD_LIMIT)} that the page takes at once.\nSend less.",
    500: "Shoestring met an error that it did not expect.\nThe terminal in which it runs has the details.",
}


def _roughly(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 90:
        return f"{minutes} min" if minutes else "< 1 min"
    return f"{seconds / 3600:.2g} hours" if seconds < 2 * 86400 else f"{seconds / 86400:,.0f} days"


def _sentence(text: str) -> str:
    """With a capital, unless it opens with the name of a file or a flag."""
    return text[0].upper() + text[1:] if text.partition(" ")[0].isalpha() else text


def _without_folder(text: str, folder: Path) -> str:
    return text.replace(os.path.join(folder, ""), "")


def _error_page(error: Exception) -> tuple[str, int]:
    if isinstance(error, HTTPException):
        code = error.code or 500
        message = _HTTP_ERRORS.get(code, "the page did not understand that request.\nGo back, and reload it.")
    elif isinstance(error, OSError):
        code = 500
        message = f"reading or writing {error.filename or 'a file'} failed: {error.strerror}.\n{remedy(error)}."
    else:
        code = 400
        message = str(error)
    return flask.render_template("error.html", error=message), code


def _with_headers(response: flask.Response) -> flask.Response:
    response.headers.update(HEADERS)
    response.headers["Cache-Control"] = "no-cache"
    return response


def create_app(workspace: Workspace, token: str, playground: Playground) -> flask.Flask:
    app: Any = flask.Flask("shoestring.ui")
    app.config.update(MAX_CONTENT_LENGTH=UPLOAD_LIMIT, WORKSPACE=workspace, PLAYGROUND=playground)
    configure(app.jinja_env)
    app.jinja_env.globals.update(upload_limit=UPLOAD_LIMIT, page_mb=PAGE_MB)
    app.jinja_env.filters.update(roughly=_roughly, sentence=_sentence, without_folder=_without_folder)
    app.add_url_rule("/views.css", "shared_styles", lambda: flask.send_file(SHARED_STYLES))
    for page in _PAGES:
        app.register_blueprint(page.routes)
    for kind in (HTTPException, ShoestringError, OSError):
        app.register_error_handler(kind, _error_page)
    app.after_request(_with_headers)
    app.wsgi_app = Guard(app.wsgi_app, token)
    return app  # type: ignore[no-any-return]
