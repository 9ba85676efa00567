"""Breaks one worker's ranks in the way that `BROKEN` names. Pairing is told nothing of it."""

import os
import signal
import sys
import threading

if "pairing.pair.worker.rank" in sys.orig_argv:
    from pairing.builtin.trainer import Trainer
    from pairing.pair.worker.exchange import Exchange
    from pairing.pair.worker.publisher import Publisher

    BROKEN, attempts, stages_ahead = os.environ["BROKEN"], [], threading.Semaphore(0)

    def compute(trainer, step, tap, compute=Trainer.compute):
        attempts.append(step)
        if BROKEN == "weight" and attempts == [1, 2]:
            trainer.model.weights["layers.0.mlp.up.weight"].detach()[0, 5] *= -1
        if BROKEN == "crash in replay" and attempts == [1, 2, 2]:
            os.kill(os.getpid(), signal.SIGSEGV)
        if BROKEN == "lag":  # Until the reference has published the last update and all of this step's gradients.
            stages_ahead.acquire(), stages_ahead.acquire()
            print("began a step after the reference had computed it", flush=True)
        return compute(trainer, step, tap)

    def deliver(exchange, message, deliver=Exchange.deliver):
        deliver(exchange, message)
        if message.digests.ends_stage:
            stages_ahead.release()

    def on_fetch(publisher, fetch, on_fetch=Publisher.on_fetch):
        if BROKEN == "crash in fetch":
            os.kill(os.getpid(), signal.SIGSEGV)
        on_fetch(publisher, fetch)

    Trainer.compute, Exchange.deliver, Publisher.on_fetch = compute, deliver, on_fetch
