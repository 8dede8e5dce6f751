"""Why a call failed, and whether it may have taken effect all the same."""


class Error(Exception):
    """`code` is the number, in the native protocol, of what a server last said, if that is why the call failed."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class NotApplied(Error):
    """The call changed nothing."""


class Refused(NotApplied):
    """The store said no."""


class OutcomeUnknown(Error):
    """The write may have been applied, or may yet be."""


class Compacted(Refused):
    """A watch has ended, because history below `revision` is gone."""

    def __init__(self, message: str, code: int | None = None, revision: int = 0) -> None:
        super().__init__(message, code)
        self.revision = revision
