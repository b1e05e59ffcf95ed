"""Runs inside vLLM. It repeats the server's own set-up with other flags, far sooner than a restart."""

from importlib import import_module
from typing import Any


async def reconfigure(request: Any, call_next: Any) -> Any:
    if request.url.path != "/reconfigure":
        return await call_next(request)
    state, flags = request.app.state, await request.json()
    vars(state.args).update(flags)
    config = _load_model(state.args) if "model" in flags else state.vllm_config
    state.online_renderer.renderer.shutdown()
    set_up = import_module("vllm.entrypoints.launchers.render.app_state").init_render_app_state
    await set_up(config, state, state.args)
    return import_module("starlette.responses").JSONResponse({})


def _load_model(flags: Any) -> Any:
    import_module("vllm.tokenizers.registry").cached_get_tokenizer.cache_clear()
    arguments = import_module("vllm").AsyncEngineArgs.from_cli_args(flags)
    return import_module("vllm.config").VllmConfig(
        model_config=arguments.create_model_config(),
        structured_outputs_config=arguments.create_structured_outputs_config(),
    )
