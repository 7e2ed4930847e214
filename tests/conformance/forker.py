"""Makes an emulated server quick to start: the engine is imported once, and forked for each.

`forker.py ENGINE SOCKET` is that process. `forker.py ENGINE SOCKET env NAME=VALUE... WORDS...` is a
launcher's prefix, which stands for the server for as long as it runs.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback

VLLM_IMPORTS = """
    entrypoints.cli.benchmark.main entrypoints.cli.serve entrypoints.cli.run_batch
    entrypoints.cli.openai v1.worker.cpu.standalone_model_runner v1.engine.core
    model_executor.models.transformers model_executor.models.qwen3_moe
    model_executor.layers.quantization.modelopt
"""


def import_vllm():
    from vllm.entrypoints.cli.main import main
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    for name in VLLM_IMPORTS.split():
        importlib.import_module(f"vllm.{name}")
    return main


def import_sglang():
    importlib.import_module("sglang.launch_server")
    importlib.import_module("quant_pipeline.serving.sglang_cpu.server")
    importlib.import_module("sglang.srt.models.registry").ModelRegistry.get_supported_archs()
    return lambda: runpy.run_module("sglang.launch_server", run_name="__main__")


# How each engine is imported, and the words that start its server, of which the last is argv[0].
ENGINES = {
    "vllm": (import_vllm, ["vllm"]),
    "sglang": (import_sglang, ["python3", "-m", "sglang.launch_server"]),
}


def fork_servers(engine, address):
    gc.disable()
    import torch

    # Whatever this CPU has, the plugin must keep the engine off the branches for these.
    for name in ("avx512", "avx512_bf16", "amx_tile"):
        setattr(torch.cpu, f"_is_{name}_supported", lambda: True)
    main = ENGINES[engine][0]()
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


def stand_for(engine, address, _env, *command):
    first = next(index for index, word in enumerate(command) if "=" not in word)
    variables, words = dict(word.split("=", 1) for word in command[:first]), command[first:]
    start = ENGINES[engine][1]
    if list(words[: len(start)]) != start:
        os.execve(sys.executable, [sys.executable, *words[1:]], os.environ | variables)
    words = words[len(start) - 1 :]
    with socket.socket(socket.AF_UNIX) as forker:
        forker.connect(address)
        socket.send_fds(forker, [json.dumps([words, variables]).encode()], [1])
        forker.recv(1)
    sys.exit(1)


if __name__ == "__main__":
    (stand_for if sys.argv[3:] else fork_servers)(*sys.argv[1:])
