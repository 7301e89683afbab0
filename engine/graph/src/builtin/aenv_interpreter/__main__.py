"""The HTTP routes. They check no token: the host's proxy has done that."""

import asyncio
import contextlib
import json
import os
from contextlib import aclosing
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import Application, RequestHandler

from .contexts import Contexts
from .errors import Refusal

PORT = 49999


class Handler(RequestHandler):
    def initialize(self, contexts: Contexts) -> None:
        self.contexts = contexts

    def field(self, name: str, kind: type = str) -> Any:
        try:
            value = json.loads(self.request.body or b"{}").get(name)
        except (ValueError, AttributeError):
            raise Refusal(400, "the body must be a JSON object") from None
        if value is not None and not isinstance(value, kind):
            raise Refusal(400, f"{name} must be a {'string' if kind is str else 'JSON object'}")
        return value

    def answer(self, body: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(body))

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1]
        self.answer({"code": status_code, "message": error.message if isinstance(error, Refusal) else str(error)})


class Health(Handler):
    def get(self) -> None:
        self.set_status(204)


class Execute(Handler):
    streaming: "asyncio.Task[None] | None" = None

    async def post(self) -> None:
        self.streaming = asyncio.create_task(self.stream())
        # Either means that the client has hung up, and that its cell has been interrupted.
        with contextlib.suppress(asyncio.CancelledError, StreamClosedError):
            await self.streaming

    async def stream(self) -> None:
        code, variables = self.field("code"), self.field("env_vars", dict) or {}
        if code is None:
            raise Refusal(400, "the request has no code")
        if not all(name and "=" not in name and isinstance(value, str) for name, value in variables.items()):
            raise Refusal(400, "env_vars must give a string for each name, and no name may hold '='")
        context_id = self.field("context_id")
        context = self.contexts.get(context_id) if context_id else await self.contexts.default(self.field("language"))
        self.set_header("Content-Type", "application/x-ndjson")
        async with aclosing(context.run(code, variables)) as outputs:
            async for output in outputs:
                self.write(json.dumps(output) + "\n")
                await self.flush()

    def on_connection_close(self) -> None:
        if self.streaming:
            self.streaming.cancel()


class AllContexts(Handler):
    def get(self) -> None:
        self.answer([context.describe() for context in self.contexts])

    async def post(self) -> None:
        self.answer((await self.contexts.create(self.field("language"), self.field("cwd"))).describe())


class OneContext(Handler):
    async def delete(self, context_id: str) -> None:
        await self.contexts.remove(context_id)


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        await self.contexts.get(context_id).restart()


class Forked(Handler):
    def post(self) -> None:
        """The body is the new sandbox's environment, as `env -0` prints it."""
        pairs = (entry.partition("=") for entry in os.fsdecode(self.request.body).split("\0") if entry)
        self.contexts.enter_sandbox({name: value for name, _, value in pairs})


async def serve() -> None:
    contexts = Contexts()
    await contexts.default("python")
    handlers = {
        "/health": Health,
        "/execute": Execute,
        "/contexts": AllContexts,
        "/contexts/([^/]+)": OneContext,
        "/contexts/([^/]+)/restart": Restart,
        "/aenv/forked": Forked,
    }
    application = Application([(path, handler, {"contexts": contexts}) for path, handler in handlers.items()])
    application.listen(PORT, "127.0.0.1")
    await asyncio.Event().wait()


asyncio.run(serve())
