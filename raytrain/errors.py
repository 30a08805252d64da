"""The errors that raytrain raises. A message gives the cause and the way out, so the command shows no traceback."""

from raytrain.redaction import redact


class RaytrainError(Exception):
    """The base class of raytrain's errors. Credentials are taken out of the message."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class InputError(RaytrainError):
    """A mistake in a config, a command or a file."""

    exit_status = 2


class StorageError(InputError):
    """A disk or an object store refused, or did not answer."""


class OutageError(StorageError):
    """A store is down or throttling, so the same request may succeed later."""


class TrainingError(RaytrainError):
    """Training began, or was ready to, and could not go on."""


class NoRoomError(TrainingError):
    """The cluster has not had room for the workers in time."""


class SupersededError(TrainingError):
    """A newer attempt owns the run."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. It is a KeyboardInterrupt so that it also ends a script's loop over runs."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = exit_status_after(signal_number)


def exit_status_after(signal_number: int) -> int:
    """Returns the status with which shells report a command that this signal has ended."""
    return 128 + signal_number
