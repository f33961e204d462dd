"""An exception for each thing that a caller can do about an error.

A miss is not an error, and neither is a page that fails its check: both give a shorter hit.
"""


class MemraError(Exception):
    """The base of Memra's exceptions."""


class InvalidError(MemraError, ValueError):
    """The arguments are wrong. The same call will fail again."""


class TryLaterError(MemraError):
    """A resource is short or out of reach now. The same call may succeed later."""


class WaitTimeoutError(TryLaterError, TimeoutError):
    """`Ticket.wait` ran out of time. The work goes on, and the ticket can be waited for again."""


class CorruptError(MemraError):
    """Data failed its check and was not accepted."""


class DeviceLostError(MemraError):
    """The device faulted. Nothing more will run in its context."""


class UnavailableError(MemraError):
    """This machine lacks what the call needs, such as a GPU or a folder that can be written."""
