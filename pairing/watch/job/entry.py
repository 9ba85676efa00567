"""The start of each Python process of a watched job. Nothing happens until it imports torch."""

from pairing.script.hooks.imports import AfterImport, import_our_xxhash
from pairing.watch.job.channel import Settings, report_failure


def start() -> None:
    AfterImport("torch", lambda _: _attach()).__enter__()


def _attach() -> None:
    try:
        import_our_xxhash()
        from pairing.watch.job.step_hooks import StepHooks

        StepHooks(Settings.from_environment()).install()
    except Exception as error:
        report_failure(None, error)
