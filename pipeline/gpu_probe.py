"""The checks that run on a GPU node. Each returns the cause of a failure, or None."""

import os
import shutil
import subprocess
import sysconfig

MATRIX_SIZE = 64


def probe_cuda() -> str | None:
    """Compute a small matrix product on each visible GPU, in bf16 where the GPU supports it."""
    try:
        import torch

        torch.cuda.init()
        for index in range(torch.cuda.device_count()):
            torch.cuda.set_device(index)
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
            ones = torch.ones(MATRIX_SIZE, MATRIX_SIZE, dtype=dtype, device="cuda")
            if not (ones @ ones).eq(MATRIX_SIZE).all():
                return f"a {dtype} matrix product on {torch.cuda.get_device_name()} gave a wrong result"
    except Exception as error:  # a missing driver, library or CUDA build each raises a different type
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


def probe_c_compiler() -> str | None:
    """Find the compiler as Triton does, and parse `Python.h` with it: Triton's launchers include that header."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        return "CC is not set, and neither gcc nor clang is on PATH"
    command = [compiler, "-fsyntax-only", f"-I{sysconfig.get_path('include')}", "-x", "c", "-"]
    try:
        process = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, check=False)
    except OSError as error:
        return f"cannot run {compiler}: {error.strerror}"
    if process.returncode:
        first_error = next((line for line in process.stderr.splitlines() if "error" in line), "no error message")
        return f"{compiler} exited with status {process.returncode}: {first_error}"
    return None
