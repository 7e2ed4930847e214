"""Ask a server about one of the held-out images, as a chat client would."""

import base64
import io
from pathlib import Path

from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.runtime.images import QUESTION, open_image
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.serving.runner import RunningServer
from quant_pipeline.serving.server import ServerUnderTest

LONGEST_SIDE = 448
ANSWER_TOKENS = 32
CHECK = "generates_with_default_options"


def ask_about_image(
    server: ServerUnderTest, running: RunningServer, setup: EngineTestSetup, folder: Path
) -> Outcome:
    if setup.model.images is None or setup.illustrated is None:
        return Outcome()
    if server.emulated:
        message = "The emulation runs no vision encoder, so it was asked only about text."
        return Outcome({}, {CHECK: [rules.FIRST_FORWARD.info(server.name, message)]})
    png = io.BytesIO()
    open_image(setup.model.images.chats(setup.illustrated).files[0], LONGEST_SIDE).save(png, "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    body = {
        "model": str(folder.absolute()),
        "messages": [{"role": "user", "content": parts}],
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
    }
    with running.expecting_usual_answers():
        reply = running.post("/v1/chat/completions", body)["choices"][0]["message"]
    # A reasoning model may spend all of its tokens on reasoning, so that counts as an answer too.
    answer = "".join(reply.get(key) or "" for key in ("reasoning", "reasoning_content", "content"))
    silent = rules.FIRST_FORWARD.error(server.name, "Asked about an image, it answers nothing.")
    return Outcome({"image_answer": answer}, {CHECK: [] if answer.strip() else [silent]})
