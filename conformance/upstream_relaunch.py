"""Loaded by vLLM's --middleware: starts its render server afresh with other arguments, in a second."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.utils.argparse_utils import FlexibleArgumentParser

_PARSER = make_arg_parser(FlexibleArgumentParser())


async def relaunch(request: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    if request.url.path != "/relaunch":
        return await call_next(request)
    arguments = _PARSER.parse_args(await request.json())
    validate_parsed_serve_args(arguments)
    engine = AsyncEngineArgs.from_cli_args(arguments)
    config = VllmConfig(
        model_config=engine.create_model_config(),
        structured_outputs_config=engine.create_structured_outputs_config(),
    )
    await init_render_app_state(config, request.app.state, arguments)
    return import_module("starlette.responses").JSONResponse({})
