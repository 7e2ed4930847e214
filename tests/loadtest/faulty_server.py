"""A server that goes wrong on purpose: `faulty_server.py FAULT PID_FILE --host H --port P`.

It first starts a worker that leaves its session, as engines' workers do, and records both ids.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FAULT, PID_FILE, _, HOST, _, PORT = sys.argv[1:]
TEXT = {"choices": [{"text": "a", "finish_reason": None}]}
LAST = {"choices": [{"text": "b", "finish_reason": "length"}]}
WHOLE_STREAM = f"data: {json.dumps(TEXT)}\n\ndata: {json.dumps(LAST)}\n\ndata: [DONE]\n\n".encode()
# The warm-up and the first level of concurrency take five.
STREAMS = itertools.count()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if FAULT == "never-ready" else 200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if FAULT == "crash-under-load" and (not body.get("stream") or next(STREAMS) < 5):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(WHOLE_STREAM if body.get("stream") else json.dumps(TEXT).encode())
            return
        if FAULT in ("crash-on-request", "crash-under-load"):
            print("RuntimeError: CUDA out of memory. Tried to allocate 2 GiB", flush=True)
            os._exit(1)
        if FAULT == "hang":
            time.sleep(3600)
        self.send_response(500 if FAULT == "status-500" else 200)
        self.end_headers()
        replies = {
            "garbage": b"data: \xff<html>\n\n",
            "half-stream": f"data: {json.dumps(TEXT)}\n\n".encode(),
            "error-event": b'data: {"error": "kernel failed"}\n\n',
        }
        self.wfile.write(replies.get(FAULT, b"broken"))


worker = subprocess.Popen(["sleep", "3600"], start_new_session=True)
Path(PID_FILE).write_text(json.dumps({"pids": [os.getpid(), worker.pid], "port": int(PORT)}))
if FAULT == "crash":
    print("ValueError: 384 is not divisible by 256", flush=True)
    sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
if FAULT == "ignore-sigterm":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
ThreadingHTTPServer((HOST, int(PORT)), Handler).serve_forever()
