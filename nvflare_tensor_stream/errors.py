"""The package's exceptions. Only `TensorStreamError` is public; the subclasses say whose fault it was."""


class TensorStreamError(Exception):
    """A transfer, a stored file or a job's set-up failed. The message gives the cause and what to do."""


class ConfigError(TensorStreamError, ValueError):
    """The job is set up wrongly, and every later task would fail the same way."""


class PayloadError(TensorStreamError, ValueError):
    """A model holds something that cannot be carried, aggregated or saved."""


class PeerError(TensorStreamError):
    """The other end broke the protocol or a limit."""


class BaseMismatch(PeerError):
    """A frame cannot be decoded against its base, so one of the two is damaged."""


class StorageError(TensorStreamError):
    """The working folder is full or unusable, or a file in it is damaged."""


class TaskOver(TensorStreamError):
    """The job was aborted, or the server no longer waits for this task."""


class RankError(TensorStreamError):
    """Another process of the same trainer has failed or gone. The message quotes none of the site's data."""


class Retry(TensorStreamError):
    """One message was lost or damaged. Sending it again is safe."""
