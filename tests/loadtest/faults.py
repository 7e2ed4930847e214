"""Start faulty_server.py, and see what it left behind."""

import json
import socket
import sys
from pathlib import Path

import psutil

from quant_pipeline.serving.runner import HOST

FAULTY = Path(__file__).with_name("faulty_server.py")


def faulty(fault, folder):
    return [sys.executable, str(FAULTY), fault, str(folder / "started.json")]


def leftovers(folder):
    started = json.loads((folder / "started.json").read_text())
    left = [pid for pid in started["pids"] if psutil.pid_exists(pid)]
    with socket.socket() as client:
        if client.connect_ex((HOST, started["port"])) == 0:
            left.append(f"port {started['port']}")
    return left
