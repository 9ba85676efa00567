"""A TCP relay on loopback that can delay, damage or drop what it carries."""

import queue
import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, target, delay=0.0, downstream=lambda data: data):
        host, _, port = target.rpartition(":")
        self._target, self._delay, self._downstream = (host, int(port)), delay, downstream
        self._listener, self._open, self._down_until = socket.create_server(("127.0.0.1", 0)), [], 0
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        _in_background(self._accept)

    def drop(self, seconds):
        self._down_until = time.monotonic() + seconds
        while self._open:
            with self._open.pop() as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            try:
                if time.monotonic() < self._down_until:
                    raise ConnectionRefusedError
                far = socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            self._open += [near, far]
            _in_background(self._carry, near, far, lambda data: data)
            _in_background(self._carry, far, near, self._downstream)

    def _carry(self, source, sink, change):
        under_way = queue.SimpleQueue()

        def deliver():
            with suppress(OSError):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for due, data in iter(under_way.get, None):
                    time.sleep(max(due - time.monotonic(), 0))
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_RDWR)

        _in_background(deliver)
        with suppress(OSError):
            while data := source.recv(1 << 16):
                under_way.put((time.monotonic() + self._delay, change(data)))
        under_way.put(None)


def _in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()
