"""Real MinIO, Redis and PostgreSQL servers on loopback. `.ci/install-servers` installs them."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import s3fs

INSTALLED = Path(__file__).parents[1] / ".venv-servers" / "bin"


def program(name):
    path = shutil.which(name, path=f"{INSTALLED}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        pytest.skip(f"{name} is not installed; run .ci/install-servers")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=600, pause=0.2):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if value := condition():
                return value
        time.sleep(pause)
    raise TimeoutError(f"{condition} stayed false for {seconds} s")


@contextmanager
def running(command, log, **options):
    """A process that ends with the block, along with all that it started."""
    with Path(log).open("ab") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Minio:
    def __init__(self, folder):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "a-secret-for-tests",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @contextmanager
    def up(self):
        command = [program("minio"), "server", self.folder / "data", "--address", self.address]
        command += ["--certs-dir", self.folder / "certs"]
        command += ["--console-address", f"127.0.0.1:{free_port()}"]
        settings = {
            "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        with running(command, self.folder / "log", env=os.environ | settings) as process:
            wait_for(lambda: urllib.request.urlopen(f"http://{self.address}/minio/health/cluster"))
            yield process

    def new_bucket(self):
        name = uuid.uuid4().hex
        s3fs.S3FileSystem(endpoint_url=f"http://{self.address}").mkdir(name)
        return f"s3://{name}"


@contextmanager
def minio_client(folder):
    """A server, not yet up, that this process and its children take for S3."""
    server = Minio(folder)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with minio_client(tmp_path_factory.mktemp("minio")) as server, server.up():
        yield server


@contextmanager
def redis(folder):
    port = free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running(command, folder / "redis.log", cwd=folder):
        wait_for(lambda: not socket.create_connection(("127.0.0.1", port)).close())
        yield f"redis://127.0.0.1:{port}/0"


@contextmanager
def postgres():
    port = str(free_port())
    # PostgreSQL refuses to run as root, and no other user can enter pytest's folders.
    user = "nobody" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        data, options = f"{folder}/data", {"user": user, "cwd": folder}
        initdb = [
            program("initdb"),
            "-D",
            data,
            "-U",
            "postgres",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "-N",
        ]
        subprocess.run(initdb, check=True, capture_output=True, **options)
        address = ["-h", "127.0.0.1", "-p", port]
        command = [program("postgres"), "-D", data, *address, "-k", folder, "-F"]
        with running(command, f"{folder}/log", **options):
            wait_for(lambda: subprocess.call([program("pg_isready"), "-q", *address]) == 0)
            yield f"postgresql+psycopg2://postgres@127.0.0.1:{port}/postgres"
