from tornado.web import HTTPError


class Refusal(HTTPError):
    """Becomes an error's JSON body."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.message = message


class KernelStopped(Exception):
    """Its text says why."""
