"""Launches two ranks. The first fails as the argument says, while the second is in a collective with it."""

import os
import socket
import sys
import time
from pathlib import Path

import psutil
import torch

from pairing.builtin.launcher import Launcher
from pairing.config.job import Job


def main(inputs, mesh, device):
    mesh.world.sum(torch.ones(1))
    if mesh.world.rank == 1:
        mesh.world.sum(torch.ones(1))
    elif sys.argv[1] == "raises":
        raise RuntimeError("illegal memory access")
    else:
        for connection in psutil.Process().net_connections():
            if connection.status == psutil.CONN_ESTABLISHED:
                socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
        time.sleep(600)


print(Launcher(Job(dp=2, device="cpu"), Path.cwd()).run(main, range(2)).model_dump_json(), flush=True)
os._exit(0)
