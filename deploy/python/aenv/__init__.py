"""What aenv has beyond E2B's SDK. The sandboxes that it gives and takes are the SDK's own."""

from .async_client import AsyncClient
from .client import Client
from .values import AenvError, Applied, Job, Result, Warmed

__all__ = ["AenvError", "Applied", "AsyncClient", "Client", "Job", "Result", "Warmed"]
