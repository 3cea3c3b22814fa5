"""/v1/models."""

from datetime import datetime

from pannier.api.endpoint import Call, Reply
from pannier.api.replies import Json, json_reply


async def every_model(call: Call) -> Reply:
    stored = await call.service.library.list()
    data = [_entry(model["name"], model["modified_at"]) for model in stored]
    return json_reply({"object": "list", "data": data})


async def one_model(call: Call) -> Reply:
    name = call.request.path_params["model"]
    shown = await call.service.library.show(name, False)
    return json_reply(_entry(name, shown["modified_at"]))


def _entry(name: str, modified_at: str) -> Json:
    *folders, _ = name.split("/")
    return {
        "id": name,
        "object": "model",
        "created": int(datetime.fromisoformat(modified_at).timestamp()),
        "owned_by": folders[-1] if folders else "library",
    }
