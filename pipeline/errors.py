"""The error that is the user's to fix, and the one that is not."""

import difflib
import errno
from collections.abc import Iterable


class UserError(Exception):
    """Bad input or options. Its message names the cause and the fix, and is shown with no traceback."""


class StoreUnreachableError(UserError):
    """An object store did not answer, or refused."""


class CorruptArtifactError(UserError):
    """A stored file does not match its checksum."""


class TrackingMessageError(Exception):
    """MLflow is reachable, but one message failed in a way that may be temporary."""


class Saved(BaseException):
    """Ends a function that has saved its work when it was asked to."""


class WorkerError(Exception):
    """An unexpected exception in a worker. Its message is the worker's traceback."""


def as_user_error(error: BaseException) -> UserError | None:
    """A full disk or a lost store, wherever it surfaced and whatever was made of it there; else a `UserError`."""
    cause: BaseException | None = error
    while cause and not isinstance(error, StoreUnreachableError):
        if isinstance(cause, OSError) and "AWS Error" in str(cause):
            return StoreUnreachableError(
                f"S3 failed ({str(cause).strip()}). Check the bucket, AWS_ENDPOINT_URL and the credentials, and run "
                "again: finished work is kept"
            )
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return UserError(
                f"the disk is full ({cause.strerror}). Free some space, as with `clozeline gc`, and run again: "
                "finished work is kept"
            )
        cause = cause.__cause__
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EEXIST, errno.ENOTDIR, errno.EROFS):
        return UserError(str(error))
    return error if isinstance(error, UserError) else None


def nearest(word: object, known: Iterable[str]) -> str:
    """The end of a message about a misspelt word: the closest known one, or else all of them."""
    choices = sorted(known)
    if close := difflib.get_close_matches(str(word), choices, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from {', '.join(choices)}" if choices else "there is none to choose from"
