"""Every error that a user can cause. Each message is one line that names the cause."""


class PlaitError(Exception):
    """The base of all of plait's errors."""


class FileError(PlaitError):
    """A file is missing, damaged or not what its name says, or cannot be written."""


class UnsupportedError(PlaitError):
    """A model, weight type or setting that plait does not implement."""


class InputError(PlaitError, ValueError):
    """An argument is of the wrong kind or out of range."""


class BatchError(InputError):
    """A batch breaks the rules of `Context.decode`."""


class TemplateError(InputError):
    """The chat template is missing or broken, or refused the conversation."""


class ContextLengthError(InputError):
    """A prompt is longer than the context, so no retry can succeed."""


class NoRoomError(PlaitError):
    """Memory is full. The call may succeed once something has been removed."""


class UnavailableError(PlaitError):
    """Part of a cluster is down. The call may succeed once it is back."""


class LostError(UnavailableError):
    """A backend has lost a context's memory. The context is now empty, and can be used again."""


class RollbackError(PlaitError):
    """A sequence cannot be cut at the row that was asked for."""
