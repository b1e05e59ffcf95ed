"""Runs inside vLLM. It repeats the server's own set-up with other flags, far sooner than a restart."""

from importlib import import_module
from typing import Any


async def reconfigure(request: Any, call_next: Any) -> Any:
    if request.url.path != "/reconfigure":
        return await call_next(request)
    state = request.app.state
    vars(state.args).update(await request.json())
    set_up = import_module("vllm.entrypoints.launchers.render.app_state").init_render_app_state
    await set_up(state.vllm_config, state, state.args)
    return import_module("starlette.responses").JSONResponse({})
