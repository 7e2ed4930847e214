import socket

from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.tasks.job import Job
from quant_pipeline.tasks.served import ServedLM
from tests.data.test_mistral import save_tekken


def test_a_served_task_is_tokenized_as_the_calibration_data_was(tmp_path):
    tokenizer = Tokenizer(save_tekken(tmp_path, 7))
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = Job([], None, None, folder=str(tmp_path), port=server.getsockname()[1], context=64)
        client = ServedLM(job, tokenizer)
    assert client.tok_encode("ab") == tokenizer.encode("ab", is_chat=False)
    assert client.tok_encode("ab")[0] == 1
    assert client.eos_string == "</s>"
    assert client.tokenizer.chat_template == tokenizer.inner.chat_template
