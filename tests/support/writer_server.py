"""A server with OpenAI's chat API, on loopback, that writes as a careful model would for `synth`."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def careful_writer(prompt):
    """For a sentence, two questions: each quotes it without one of its long words. For a fact, wordings of it."""
    if found := re.search(r"on this sentence: (.*)", prompt):
        words = re.findall(r"\w+", found[1])
        answers = sorted(set(words), key=lambda word: (-len(word), word))[:2]
        rests = {answer: " ".join(word for word in words if word != answer) for answer in answers}
        return "".join(f"Q: What: {rest}?\nOr: Which one: {rest}?\nA: {answer}\n" for answer, rest in rests.items())
    if "other matters" in prompt:
        return "1. Do you sell zeppelins?"
    if found := re.search(r"Question: (.*)", prompt):
        return "\n".join(f"{n}. {opener} {found[1]}" for n, opener in enumerate(("Tell me:", "Please,", "So"), 1))
    return "B" if "A or B" in prompt else prompt.upper()


@contextlib.contextmanager
def writer_server(write=careful_writer):
    """Yield the server, which has its `url` and the `requests` so far.

    `write` is given the last message. It returns a text, a choice as a dict, or a status with an error's fields.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request | {"key": self.headers["Authorization"]})
            written = write(request["messages"][-1]["content"]) if self.path.startswith("/v1/") else (404, {})
            if isinstance(written, str):
                written = {"message": {"role": "assistant", "content": written}, "finish_reason": "stop"}
            status, body = (
                (written[0], {"error": written[1]}) if type(written) is tuple else (200, {"choices": [written]})
            )
            content = json.dumps(body).encode()
            self.send_response(status)
            for name, value in (("Content-Type", "application/json"), ("Retry-After-Ms", 1)):
                self.send_header(name, str(value))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
