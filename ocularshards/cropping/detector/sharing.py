"""One copy of a network on a GPU for all the workers of a node.

The first worker to ask becomes the server, in threads beside its own work, and the others send it their batches.
If it leaves, another takes its place. No batch is mixed with another worker's, so results do not depend on timing.
"""

import errno
import hashlib
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, answer_challenge, deliver_challenge
from typing import Any

from ocularshards.errors import OcularshardsError, one_line

_ATTEMPTS, _PAUSE = 100, 0.05


class Shared:
    """Calls `function` in only one of the processes on this Linux machine that have the same `secret`."""

    def __init__(self, function: Callable[..., Any], secret: bytes):
        self._function, self._secret = function, secret
        # An abstract socket has one owner, and goes when that does. Both ends prove that they know the secret.
        self._address = f"\0ocularshards-{hashlib.sha256(secret).hexdigest()[:32]}"
        self._connection: Connection[Any, Any] | None = None
        self._serves = False
        self._calling, self._running = threading.Lock(), threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        with self._calling:
            for _ in range(_ATTEMPTS):
                if self._serves or (self._connection is None and self._start_serving()):
                    return self._run(arguments)
                try:
                    self._connection = self._connection or Client(self._address, "AF_UNIX", self._secret)
                    self._connection.send(arguments)
                    result = self._connection.recv()
                except OSError, EOFError:
                    self._connection = None
                    time.sleep(_PAUSE)
                    continue
                if isinstance(result, OcularshardsError):
                    raise result
                return result
        raise OcularshardsError("The worker that holds the detector on the GPU does not answer.")

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        try:
            with self._running:
                return self._function(*arguments)
        except OcularshardsError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise OcularshardsError(f"The detector failed on the GPU ({one_line(error)}).") from None

    def _start_serving(self) -> bool:
        try:
            listener = Listener(self._address, "AF_UNIX", backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        self._serves = True
        return True

    def _accept(self, listener: Listener) -> None:
        while True:
            try:
                threading.Thread(target=self._answer, args=(listener.accept(),), daemon=True).start()
            except OSError:
                time.sleep(_PAUSE)

    def _answer(self, connection: Connection[Any, Any]) -> None:
        with connection, suppress(OSError, EOFError, AuthenticationError):
            # Here, and not in `accept`, where one silent client would keep all others out.
            deliver_challenge(connection, self._secret)
            answer_challenge(connection, self._secret)
            while True:
                arguments = connection.recv()
                try:
                    connection.send(self._run(arguments))
                except OcularshardsError as error:
                    connection.send(error)
