"""Run lm-eval's requests on a server."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.models.openai_completions import LocalCompletionsAPI

from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.serving.runner import HOST, RunningServer
from quant_pipeline.tasks.deployed import SKIP_SPECIAL
from quant_pipeline.tasks.job import REQUEST_TIMEOUT_SECONDS, Job


class ServedLM(LocalCompletionsAPI):
    """lm-eval's client, with calibration's tokenizer and a seed for each request."""

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        super().__init__(
            base_url=f"http://{HOST}:{job.port}/v1/completions",
            model=job.folder,
            tokenizer_backend="huggingface",
            trust_remote_code=job.trust_remote_code,
            max_length=job.context,
            num_concurrent=job.concurrency,
            timeout=REQUEST_TIMEOUT_SECONDS,
        )
        self.job, self.encode, self.tokenizer = job, tokenizer.encode, tokenizer.inner

    def tok_encode(self, string: str, add_special_tokens: bool = True, **_: Any) -> list[int]:
        """Plain text starts with the BOS token, as on transformers. A chat has its template's."""
        return self.encode(string, self.job.chat or not add_special_tokens)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """lm-eval gives all requests one seed, with which an item's samples would all be equal."""
        server = RunningServer(self.job.port or 0, Path("/dev/null"))

        def ask(number: int) -> str:
            prompt, settings = requests[number].args
            body = self._create_payload(
                self.tok_encode(prompt),
                generate=True,
                gen_kwargs=settings | {"until": [*settings["until"]]},
                seed=DEFAULT_OTHER_SEED + number,
                eos=self.eos_string,
            )
            if body.get("top_k") == 0:  # Every engine reads -1 as no limit.
                body["top_k"] = -1
            if SKIP_SPECIAL in body:
                body["spaces_between_special_tokens"] = False
            reply = server.post("/v1/completions", body, REQUEST_TIMEOUT_SECONDS)
            return str(reply["choices"][0]["text"])

        with ThreadPoolExecutor(self.job.concurrency) as pool:
            return [*pool.map(ask, range(len(requests)))]
