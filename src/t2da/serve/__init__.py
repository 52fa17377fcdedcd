"""An HTTP API and an openpi WebSocket server for an agent, and a playground page."""

from t2da.optional_dependencies import require_extra

require_extra("serve", "Serving", "fastapi", "uvicorn", "cachetools", "msgpack", "websockets")

from t2da.serve.app import create_app  # noqa: E402
from t2da.serve.settings import Access, Limits  # noqa: E402

__all__ = ["Access", "Limits", "create_app"]
