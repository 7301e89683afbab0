"""One Jupyter kernel, from its start until it stops."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from queue import Empty
from typing import Any

import zmq
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from .errors import KernelStopped, Refusal

Message = dict[str, Any]

START_SECONDS = 300
LIFE_CHECK_SECONDS = 0.5
IPYTHON_ARGUMENTS = [
    f"--IPKernelApp.extensions={__package__}.extension",
    "--InteractiveShell.colors=NoColor",
    "--HistoryManager.enabled=False",
]


def kernel_for(language: str) -> str:
    """The name of an installed kernel."""
    specs = KernelSpecManager().get_all_specs()
    by_language = {spec["spec"]["language"].lower(): name for name, spec in specs.items()} | {"python": "python3"}
    if language not in by_language:
        known = ", ".join(sorted(by_language))
        raise Refusal(400, f"no Jupyter kernel runs {language!r}: use {known}, or install one in a template")
    return str(by_language[language])


class Kernel:
    def __init__(self, manager: AsyncKernelManager) -> None:
        self._manager = manager
        self._client: Any = manager.client()
        # A kernel drops the messages that its reader has no room for.
        self._client.context.setsockopt(zmq.RCVHWM, 0)
        self._client.start_channels(stdin=False, hb=False, control=False)
        self._listeners: dict[str, asyncio.Queue[Message]] = {}
        self._readers: list[asyncio.Task[None]] = []
        self._why_stopped = "the kernel died, perhaps for lack of memory"

    @classmethod
    async def start(cls, language: str, cwd: str) -> "Kernel":
        # Abstract sockets are part of a snapshot, and leave no file behind.
        manager = AsyncKernelManager(kernel_name=kernel_for(language), transport="ipc", ip=f"@kernel-{uuid.uuid4()}")
        await manager.start_kernel(cwd=cwd, extra_arguments=IPYTHON_ARGUMENTS if language == "python" else [])
        kernel = cls(manager)
        try:
            await kernel._client.wait_for_ready(START_SECONDS)
        except RuntimeError as error:
            await kernel.stop("it did not start")
            raise Refusal(500, f"the {language} kernel did not start: {error}") from None
        channels = [kernel._client.iopub_channel, kernel._client.shell_channel]
        kernel._readers = [asyncio.create_task(kernel._read(channel)) for channel in channels]
        return kernel

    async def _read(self, channel: Any) -> None:
        while True:
            try:
                message = await channel.get_msg()
            except Empty:
                continue
            if listener := self._listeners.get(message["parent_header"].get("msg_id")):
                listener.put_nowait(message)

    async def is_alive(self) -> bool:
        return bool(self._readers and await self._manager.is_alive())

    def call(self, function: str, argument: object) -> None:
        """Queues a call to the extension in a Python kernel. It runs after every cell that was sent before."""
        if self._readers:
            code = f"__import__('sys').modules['{__package__}.extension'].{function}({argument!r})"
            self._client.execute(code, silent=True, store_history=False, stop_on_error=False)

    async def execute(self, code: str) -> AsyncGenerator[Message, None]:
        """Yields what a cell publishes. A cell whose reader leaves is interrupted."""
        request = self._client.execute(code, allow_stdin=False, stop_on_error=False)
        messages = self._listeners[request] = asyncio.Queue[Message]()
        try:
            while not is_idle(message := await self._next(messages)):
                yield message
        except (asyncio.CancelledError, GeneratorExit):
            if await self.is_alive():
                await self._manager.interrupt_kernel()
            raise
        finally:
            del self._listeners[request]

    async def _next(self, messages: "asyncio.Queue[Message]") -> Message:
        while True:
            try:
                async with asyncio.timeout(LIFE_CHECK_SECONDS):
                    return await messages.get()
            except TimeoutError:
                if not await self.is_alive():
                    raise KernelStopped(self._why_stopped) from None

    async def stop(self, why: str) -> None:
        self._why_stopped = why
        while self._readers:
            self._readers.pop().cancel()
        self._client.stop_channels()
        if self._manager.has_kernel:
            await self._manager.shutdown_kernel(now=True)


def is_idle(message: Message) -> bool:
    return bool(message["msg_type"] == "status" and message["content"]["execution_state"] == "idle")
