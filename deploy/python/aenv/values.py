"""What calls give and raise."""

from dataclasses import dataclass, field
from typing import Literal


class AenvError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, if the server refused."""


@dataclass(frozen=True)
class Applied:
    """What an apply did to one node of a file."""

    kind: str
    name: str
    action: Literal["create", "update", "keep", "remove"]
    reason: str


@dataclass(frozen=True)
class Warmed:
    name: str
    ready: int
    error: str | None


@dataclass(frozen=True)
class Result:
    """How one child of a job ended."""

    index: int
    status: str
    score: float | None
    parent: int | None
    seed: int
    attempts: int
    millis: int
    exit_code: int | None
    error: str | None
    output: str
    files: list[str]
    scores: dict[str, float] = field(default_factory=dict)
    timed_out: bool = False


@dataclass(frozen=True)
class Job:
    job: str
    labels: dict[str, str]
    children: list[Result]
    unfinished: int
    """How many children have no result, because the host failed or the run was cut short."""
