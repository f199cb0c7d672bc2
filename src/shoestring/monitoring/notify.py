"""Messages to a phone, a chat or a web hook, through apprise. Its URLs are secrets, and are never shown or stored."""

import logging
import threading
import time
from collections.abc import Sequence

from shoestring.errors import InputError
from shoestring.extras import need
from shoestring.runs.events import redacted

log = logging.getLogger(__name__)


class Notifier:
    def __init__(self, urls: Sequence[str], name: str) -> None:
        self._name = name
        self._sending = list[threading.Thread]()
        self._services = need("apprise", "--notify").Apprise() if urls else None
        for number, url in enumerate(urls, 1):
            if self._services is not None and not self._services.add(url):
                raise InputError(
                    f"--notify number {number} is no address that apprise knows.\n"
                    "Write one such as ntfy://TOPIC, tgram://TOKEN/CHAT or json://HOST/PATH."
                )

    def _deliver(self, title: str, body: str) -> None:
        try:
            arrived = self._services is not None and self._services.notify(title=title, body=body)
        except Exception:  # its message might hold the address
            arrived = False
        if not arrived:
            log.warning("A notification could not be sent.")

    def send(self, subject: str, body: str) -> None:
        """In the background."""
        if self._services is not None:
            message = f"Shoestring: {self._name}: {subject}", redacted(body)
            self._sending = [
                *filter(threading.Thread.is_alive, self._sending),
                threading.Thread(target=self._deliver, args=message, daemon=True),
            ]
            self._sending[-1].start()

    def wait(self, timeout_s: float) -> None:
        end = time.monotonic() + timeout_s
        for thread in self._sending:
            thread.join(max(0, end - time.monotonic()))
