"""fidfleet's exceptions. Each message names the input, the cause and what to change."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_URL_CREDENTIALS = re.compile(r"(?<=://)(?<!s3://)\S*@|(?<=password=)[^&\s]+")


def redact(text: str) -> str:
    """Hide the user name and password of every URL in `text`."""
    return _URL_CREDENTIALS.sub(lambda found: "***@" if found[0].endswith("@") else "***", text)


class FidfleetError(Exception):
    """A failure that is shown as one message, without a traceback."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class BadInput(FidfleetError):
    """The request cannot succeed on any machine until the user changes it."""

    exit_status = 2


class WorkerUnusable(FidfleetError):
    """This machine cannot do the work, though another might."""

    exit_status = 2


class Unavailable(FidfleetError):
    """A server or a disk is failing in a way that is usually temporary, so a retry may work."""


class JobFailed(FidfleetError):
    """A job ended without a result."""


class NoUsableWorker(JobFailed):
    """Every worker has refused a job. It stays open, since another may yet do it."""

    def __init__(self, job: str, cause: str) -> None:
        super().__init__(f"{cause} Job {job} stays open for a worker that can do it.")
        self.cause = cause


class Missing(FidfleetError):
    """An object is not in the store."""


class Unreadable(FidfleetError):
    """An object is in the store and cannot be used. It has been left as it is."""


class Damaged(Unreadable):
    """An object failed its checksum."""


class Unsupported(Unreadable):
    """An object has a format, a kind or a field that this release does not know."""


class Discarded(Damaged, Missing):
    """An object was damaged and can be recomputed, so it has been deleted and is now missing."""


def unknown(what: str, name: str, choices: Iterable[str]) -> BadInput:
    """Build the error for a name that is not among `choices`, suggesting the closest match.

    `what` is the kind of thing that was named, such as "protocol".
    """
    names = sorted(choices)
    hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, names, n=1))
    return BadInput(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(names)}.")


def describe(error: BaseException) -> str:
    """Format another library's exception on one line, for use inside our own message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}".rstrip(": .")
