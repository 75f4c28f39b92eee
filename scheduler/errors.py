"""Every error a user can meet, split by whose fault it is."""


class StagewiseError(Exception):
    """The base of all Stagewise errors, the same in process and through a client."""


class ConfigError(StagewiseError):
    """A pipeline file, or something it names, is wrong. The text lists every mistake found."""


class InputError(StagewiseError):
    """The request does not fit the pipeline. Nothing ran."""


class RejectedError(InputError):
    """For a module to raise when the caller's input is at fault. `module` is then its name."""

    def __init__(self, message: str, module: str = "") -> None:
        super().__init__(message)
        self.module = module


class ModuleError(StagewiseError):
    """A module raised, hung or died. `module` is its name."""

    def __init__(self, message: str, module: str = "") -> None:
        super().__init__(message)
        self.module = module


class CodedError(ModuleError):
    """A module's failure that names its own gRPC status, as a Triton model's can."""

    def __init__(self, message: str, module: str = "", status: str = "INTERNAL") -> None:
        super().__init__(message, module)
        self.status = status


class OverloadedError(StagewiseError):
    """The request was not accepted, because a limit is reached."""


class TooLargeError(OverloadedError):
    """No amount of waiting makes room for this request."""


class DeadlineError(StagewiseError):
    """The request's deadline passed before it finished."""


class WaitTimeout(StagewiseError, TimeoutError):
    """The wait ended first. The request lives on."""


class CancelledError(StagewiseError):
    """The request was cancelled."""


class NotFoundError(StagewiseError):
    """There is no such pipeline or ticket."""


class SessionError(NotFoundError):
    """The session has ended, has expired or has lost its state. The text says which."""


class StoppedError(StagewiseError):
    """The pipeline is stopped, and accepts no more work."""


class UnavailableError(StagewiseError):
    """The server cannot be reached, or a worker cannot start."""


class AuthError(StagewiseError):
    """A token is missing or wrong, or does not allow this call."""


def module_error(kind: str, text: str, module: str) -> StagewiseError:
    """The error for a module's failure, given the name of its class or, in capitals, its status."""
    if kind.isupper():
        return CodedError(text, module, kind)
    return RejectedError(text, module) if kind == "RejectedError" else ModuleError(text, module)
