"""Runs inside `vllm serve`, in place of a model. It answers each prompt by telling what reached it."""

import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

# Every other call of a worker gives None.
_WORKER_ANSWERS = {
    "get_kv_cache_layer_configs": [{}],
    "get_supported_kv_cache_layouts": [["LBNHC"]],
    "get_supported_tasks": [("generate",)],
    "compile_or_warm_up_model": [],
}


class ReportingExecutor(Executor):  # type: ignore[misc]
    def _init_executor(self) -> None:
        self._tokenizer = cached_tokenizer_from_config(self.model_config)
        self._answers: dict[str, Iterator[int]] = {}

    def collective_rpc(self, method: str, *arguments: Any, **settings: Any) -> Any:
        return _WORKER_ANSWERS.get(method, [None])

    def execute_model(self, step: Any, non_block: bool = False) -> Any:
        for request_id in step.finished_req_ids:
            self._answers.pop(request_id, None)
        for request in step.scheduled_new_reqs:
            prompt, sampling = zlib.crc32(repr(request.prompt_token_ids).encode()), request.sampling_params
            text = f"prompt {prompt}, temperature {sampling.temperature}, seed {sampling.seed}; the end"
            self._answers[request.req_id] = iter(self._tokenizer.encode(text, add_special_tokens=False))
        requests = list(step.num_scheduled_tokens)
        ids = [[next(self._answers[each], self._tokenizer.eos_token_id)] for each in requests]
        future: Future[Any] = Future()
        future.set_result(ModelRunnerOutput(req_ids=requests, sampled_token_ids=ids))
        return future if non_block else future.result()

    def check_health(self) -> None:
        """There is no device that could fail."""
