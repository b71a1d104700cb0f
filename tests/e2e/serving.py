"""`mlflow models serve`, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests


@contextmanager
def served(project, uri):
    """Gives a function that posts a request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = project.environment | {
        "MLFLOW_TRACKING_URI": f"sqlite:///{project.folder}/.clozeline/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager=local", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, env=environment, cwd=project.home, start_new_session=True) as server:
        try:
            while True:
                assert server.poll() is None
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield lambda body: requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=120)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
