"""A context is a kernel under an id that outlasts restarts. Its cells take turns."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from pathlib import Path

from . import outputs
from .errors import KernelStopped, Refusal
from .kernel import Kernel

SHELL_VARIABLES = {"_", "OLDPWD", "PWD", "SHLVL"}


class Context:
    def __init__(self, language: str, cwd: str, kernel: Kernel) -> None:
        self.id, self.language, self.cwd, self.kernel = str(uuid.uuid4()), language, cwd, kernel
        self._turn = asyncio.Lock()
        self._changing_kernel = asyncio.Lock()
        self._removed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def run(self, code: str, variables: dict[str, str]) -> AsyncGenerator[outputs.Output, None]:
        if variables and self.language != "python":
            raise Refusal(400, "only a Python cell takes variables: give them to the sandbox")
        async with self._turn:
            kernel = await asyncio.shield(self._live_kernel())
            if variables:
                kernel.call("set_for_cell", variables)
            try:
                async with aclosing(kernel.execute(code)) as messages:
                    async for message in messages:
                        if output := outputs.translate(message):
                            yield output
            except KernelStopped as why:
                yield outputs.error("KernelStopped", f"{why}, and its variables are gone")
            finally:
                if variables:
                    kernel.call("unset_for_cell", list(variables))

    async def _live_kernel(self) -> Kernel:
        async with self._changing_kernel:
            if not await self.kernel.is_alive():
                await self._replace_kernel()
            return self.kernel

    async def _replace_kernel(self) -> None:
        if self._removed:
            raise missing(self.id)
        await self.kernel.stop("the context was restarted")
        self.kernel = await Kernel.start(self.language, self.cwd)

    async def restart(self) -> None:
        async with self._changing_kernel:
            await self._replace_kernel()

    async def remove(self) -> None:
        async with self._changing_kernel:
            self._removed = True
            await self.kernel.stop("the context was removed")


class Contexts:
    def __init__(self) -> None:
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, str] = {}
        self._making_default = asyncio.Lock()

    def __iter__(self) -> Iterator[Context]:
        return iter(self._by_id.values())

    def get(self, context_id: str) -> Context:
        if context_id not in self._by_id:
            raise missing(context_id)
        return self._by_id[context_id]

    async def create(self, language: str | None, cwd: str | None) -> Context:
        language, directory = normalise(language), Path.home() / (cwd or "")
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise Refusal(400, f"cannot work in {directory}: {error}") from None
        context = Context(language, str(directory), await Kernel.start(language, str(directory)))
        self._by_id[context.id] = context
        return context

    async def default(self, language: str | None) -> Context:
        """The context of cells that name none. It is finished even if the caller leaves."""
        return await asyncio.shield(self._default(normalise(language)))

    async def _default(self, language: str) -> Context:
        async with self._making_default:
            if self._defaults.get(language) not in self._by_id:
                self._defaults[language] = (await self.create(language, None)).id
            return self._by_id[self._defaults[language]]

    async def remove(self, context_id: str) -> None:
        await self._by_id.pop(self.get(context_id).id).remove()

    def enter_sandbox(self, environment: dict[str, str]) -> None:
        """Gives every kernel a new sandbox's variables and random numbers."""
        # Only what differs, so that what a cell has set in its own kernel stays.
        changed = {
            name: value
            for name, value in environment.items()
            if name not in SHELL_VARIABLES and os.environ.get(name) != value
        }
        os.environ.update(changed)
        for position, context in enumerate(self):
            if context.language == "python":
                context.kernel.call("set_variables", changed)
                context.kernel.call("reseed", f"{environment['AENV_FORK_SEED']}/{position}")


def normalise(language: str | None) -> str:
    language = (language or "python").lower()
    return {"js": "javascript", "ts": "typescript"}.get(language, language)


def missing(context_id: str) -> Refusal:
    return Refusal(404, f"context {context_id} was not found")
