"""The agent's end of its ranks' channels."""

import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from pairing.watch.messages import FROM_A_RANK, Order, RankHello, RankMessage, RankTotals

_CREDENTIALS = struct.Struct("3i")


@dataclass(eq=False)
class RankLine:
    """One process of the job. After an elastic restart, a rank has a new one."""

    connection: socket.socket
    hello: RankHello | None = None
    totals: RankTotals | None = None
    has_given_up: bool = False

    def tell(self, order: Order) -> None:
        with suppress(OSError):
            self.connection.send(order.model_dump_json().encode() + b"\n", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class RankLines:
    def __init__(self, deliver: Callable[[RankLine, RankMessage | None], None]) -> None:
        """`deliver` is called on each line's own thread, and last with None."""
        self.name, self._deliver = f"pairing-{secrets.token_hex(8)}", deliver
        self._listener, self._connections = socket.socket(socket.AF_UNIX), set[socket.socket]()
        self._listener.bind(f"\0{self.name}")
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """The ranks then stop checking."""
        for each in (self._listener, *self._connections):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                # Any user of the machine can reach an abstract socket, and a hello names a program to run.
                if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
                    self._connections.add(connection)
                    threading.Thread(target=self._read, args=(RankLine(connection),), daemon=True).start()
                else:
                    connection.close()

    def _read(self, line: RankLine) -> None:
        with line.connection, suppress(OSError, ValidationError), line.connection.makefile("rb") as file:
            for text in file:
                self._deliver(line, FROM_A_RANK.validate_json(text))
        self._connections.discard(line.connection)
        self._deliver(line, None)
