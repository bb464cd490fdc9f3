"""The bodies' part of the OpenAPI page. The routes read their own bodies, to bound them, so FastAPI cannot see them."""

from typing import Any

from .messages import Strict

REFERENCE = "#/components/schemas/{model}"
OWN = (
    *("model", "messages", "prompt", "system", "images", "raw", "stream", "tools", "tool_choice", "format", "think"),
    "chat_template_kwargs",
)


class Bodies:
    def __init__(self) -> None:
        self.schemas: dict[str, Any] = {}

    def of(self, kind: type[Strict]) -> dict[str, Any]:
        """What to add to the operation that takes this body."""
        schema = kind.model_json_schema(ref_template=REFERENCE)
        self.schemas |= schema.pop("$defs", {}) | {kind.__name__: schema}
        if getattr(kind, "has_options", False):
            options = {name: field for name, field in schema["properties"].items() if name not in OWN}
            schema["properties"]["options"] = {"type": "object", "properties": options}
        content = {"application/json": {"schema": {"$ref": REFERENCE.format(model=kind.__name__)}}}
        return {"requestBody": {"required": True, "content": content}}
