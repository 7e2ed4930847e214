"""With this folder and the repository on PYTHONPATH, every Python process gets stand-in GPUs."""

from tests import standin_gpu

standin_gpu.install()
