"""Makes `vllm serve` quick to start: vLLM is imported once, and forked for each server.

`vllm_forker.py SOCKET` is that process. `vllm_forker.py SOCKET env NAME=VALUE... WORDS...` is a
launcher's prefix, which stands for the server for as long as it runs.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import threading
import traceback

IMPORTS = """
    entrypoints.cli.benchmark.main entrypoints.cli.serve entrypoints.cli.run_batch
    entrypoints.cli.openai v1.worker.cpu.standalone_model_runner v1.engine.core
    model_executor.models.transformers model_executor.models.qwen3_moe
    model_executor.layers.quantization.modelopt
"""


def fork_servers(address):
    gc.disable()
    import torch

    # Whatever this CPU has, the plugin must keep vLLM off the branches for these.
    for name in ("avx512", "avx512_bf16", "amx_tile"):
        setattr(torch.cpu, f"_is_{name}_supported", lambda: True)
    from vllm.entrypoints.cli.main import main
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for name in IMPORTS.split():
        importlib.import_module(f"vllm.{name}")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as client:
            job, (log,), *_ = socket.recv_fds(client, 1 << 20, 1)
            if os.fork() == 0:
                serve(main, client, log, *json.loads(job))
            os.close(log)


def serve(main, client, log, words, variables):
    def stop():
        os.killpg(0, signal.SIGKILL)

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(variables)
    sys.argv = words
    threading.Thread(target=lambda: client.recv(1) or stop(), daemon=True).start()
    try:
        main()
    except BaseException:
        traceback.print_exc()
    stop()


def stand_for(address, _env, *command):
    first = next(index for index, word in enumerate(command) if "=" not in word)
    variables, words = dict(word.split("=", 1) for word in command[:first]), command[first:]
    if words[0] != "vllm":
        os.execv(sys.executable, [sys.executable, *words[1:]])
    with socket.socket(socket.AF_UNIX) as forker:
        forker.connect(address)
        socket.send_fds(forker, [json.dumps([words, variables]).encode()], [1])
        forker.recv(1)
    sys.exit(1)


if __name__ == "__main__":
    (stand_for if sys.argv[2:] else fork_servers)(*sys.argv[1:])
