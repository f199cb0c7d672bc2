"""Who may use the page: a browser on this machine that has the whole address."""

import secrets
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.wrappers import Response

_HOSTS = ("127.0.0.1", "localhost")
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, a form's Origin would be null
    "X-Content-Type-Options": "nosniff",
}
_REFUSAL = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="color-scheme" content="light dark">
<meta name="viewport" content="width=device-width, initial-scale=1"><title>Shoestring</title>
<body style="font: 1rem/1.5 system-ui, sans-serif; max-width: 34rem; margin: 20vh auto; padding: 0 1rem">
<h1 style="font-size: 1.5rem">{cause}</h1>
<p>Open the whole address that <code>shoestring ui</code> printed. It is a new one each time that Shoestring starts.
"""


class Guard:
    """The token is the first part of every path. A cookie would also go to other users' servers on this machine."""

    def __init__(self, app: WSGIApplication, token: str) -> None:
        self._app = app
        self._token = token

    def _refusal(self, environ: WSGIEnvironment, token: str) -> str | None:
        host = environ.get("HTTP_HOST", "")
        name, _, port = host.partition(":")
        if name not in _HOSTS or (port and not port.isdecimal()):
            return "This page answers only at 127.0.0.1."
        if environ.get("HTTP_ORIGIN", f"http://{host}") != f"http://{host}":
            return "Another site may not use this page."
        if not secrets.compare_digest(token.encode(), self._token.encode()):
            return "This address lacks the right token."
        return None

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        token, _, path = environ.get("PATH_INFO", "").removeprefix("/").partition("/")
        if cause := self._refusal(environ, token):
            headers = HEADERS | {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
            refusal = Response(_REFUSAL.format(cause=cause), 403, headers, mimetype="text/html")
            return refusal(environ, start_response)
        return self._app(environ | {"SCRIPT_NAME": f"/{token}", "PATH_INFO": f"/{path}"}, start_response)
