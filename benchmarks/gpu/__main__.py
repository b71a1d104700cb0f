"""python -m benchmarks.gpu 'enwiki/*/wiki_*' sst2/train.tsv [ROW...]: Clozeline beside `transformers` on one GPU."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import clozeline_runs, peer_runs
from benchmarks.gpu.processes import BenchmarkProcess, GpuLock, Metrics
from benchmarks.gpu.workspace import Workspace, prepare_inputs

RACE_RATE_FACTORS = {"default": 1.0, "a third": 1 / 3, "three times": 3.0}
FINE_TUNING_RESOURCES: dict[str, dict[str, object]] = {
    "default": {},
    "CUDA graphs": {"cuda_graphs": True},
    "CUDA graphs, compiled": {"cuda_graphs": True, "compile": True},
}
MEASUREMENT_TIMEOUT_SECONDS = 150
TEST_PROCESS_COUNT = 4


@dataclass(frozen=True)
class Row:
    """One comparison: the contenders of either side, by their setting."""

    title: str
    clozeline: dict[str, Callable[[GpuLock], Metrics]]
    peers: dict[str, Callable[[GpuLock], Metrics]]


def build_rows(workspace: Workspace, race_seconds: float) -> dict[str, Row]:
    """Return the rows by name, the most important first."""

    def build_pretraining_row(title: str, peer: str, shards: str, optimizers: list[str], attentions: list) -> Row:
        family = peer.partition("-")[0]
        return Row(
            title,
            {name: partial(clozeline_runs.measure_pretraining, workspace, family, shards, name) for name in optimizers},
            {
                name or "targets": partial(peer_runs.measure_pretraining, workspace, peer, shards, name)
                for name in attentions
            },
        )

    fine_tune = partial(clozeline_runs.measure_fine_tuning, workspace)
    fine_tune_peer = partial(peer_runs.measure_fine_tuning, workspace)
    race = partial(clozeline_runs.measure_race, workspace, "packed-128", race_seconds)
    return {
        "modernbert": build_pretraining_row(
            "ModernBERT, length 1,024",
            "modernbert",
            "packed-1024",
            ["adamw", "muon"],
            ["sdpa", "flex_attention"],
        ),
        "bert-128": build_pretraining_row("BERT, length 128", "bert", "pairs-128", ["adamw"], ["sdpa"]),
        "bert-512": build_pretraining_row("BERT, length 512", "bert", "pairs-512", ["adamw"], ["sdpa"]),
        "xlnet": build_pretraining_row("XLNet, length 512", "xlnet-targets", "permutations-512", ["adamw"], [None]),
        "fine-tuning": Row(
            "Fine-tuning BERT on SST-2",
            {name: partial(fine_tune, resources) for name, resources in FINE_TUNING_RESOURCES.items()},
            {"dynamic padding": partial(fine_tune_peer, False), "CUDA graphs": partial(fine_tune_peer, True)},
        ),
        "prediction": Row(
            "Prediction on SST-2",
            {"default": partial(clozeline_runs.measure_prediction, workspace)},
            {"sorted by length": partial(peer_runs.measure_prediction, workspace)},
        ),
        "race": Row(
            f"Held-out loss after {race_seconds:.0f} s",
            {name: partial(race, factor) for name, factor in RACE_RATE_FACTORS.items()},
            {"tuned AdamW": partial(peer_runs.measure_race, workspace, "packed-128", race_seconds)},
        ),
    }


def print_row(name: str, title: str, clozeline: dict[str, Metrics], peers: dict[str, Metrics]) -> None:
    """Print a Markdown line for each contender. The lead is over the fastest peer."""
    peer_rates = [rate for metrics in peers.values() for rate in metrics.values()]
    for side, results in (("Clozeline", clozeline), ("`transformers`", peers)):
        for setting, metrics in results.items():
            if not metrics:
                text = "failed"
            elif name == "race":
                text = f"{metrics['loss']:.3f}, at a learning rate of {metrics['learning_rate']:.2g}"
            elif results is peers:
                text = ", ".join(f"{rate:,.0f} {mode}" for mode, rate in metrics.items())
            else:
                text = _format_speed(metrics, max(peer_rates, default=0))
            print(f"| {title} | {side}, {setting} | {text} |", flush=True)


def _format_speed(metrics: Metrics, peer_rate: float) -> str:
    unit = "tokens" if "tokens_per_second" in metrics else "texts"
    rate = metrics[f"{unit}_per_second"]
    parts = [f"{rate:,.0f} {unit}/s"]
    if "mfu" in metrics:
        parts.append(f"{metrics['mfu']:.1%} MFU, {metrics['peak_memory_bytes'] / 1e9:.1f} GB")
    if peer_rate:
        parts.append(f"{rate / peer_rate:.2f}x")
    return ", ".join(parts)


def run_rows(rows: dict[str, Row], should_test: bool, compile_timeout: float) -> None:
    """Compile every contender while the GPU tests run, and then measure and print row by row."""
    with ExitStack() as stack:

        def start_contenders(
            name: str, functions: dict[str, Callable[[GpuLock], Metrics]]
        ) -> dict[str, BenchmarkProcess]:
            contenders = {
                setting: BenchmarkProcess(f"{name}, {setting},", function) for setting, function in functions.items()
            }
            for contender in contenders.values():
                stack.callback(contender.stop)
            return contenders

        deadline = time.monotonic() + compile_timeout
        sides = {
            name: [start_contenders(name, row.clozeline), start_contenders(name, row.peers)]
            for name, row in rows.items()
        }
        if should_test:
            command = [sys.executable, "-m", "pytest", "-q", f"--numprocesses={TEST_PROCESS_COUNT}", "tests/gpu"]
            status = subprocess.call(command, stdout=sys.stderr, env=os.environ | {"TEST_ON_GPU": "1"})
            print(f"| `tests/gpu` | Clozeline | {'failed' if status else 'passed'} |", flush=True)
        for row_sides in sides.values():
            for contender in (contender for side in row_sides for contender in side.values()):
                contender.wait_until_ready(deadline - time.monotonic())
        print(f"Compiled in {time.monotonic() - deadline + compile_timeout:.0f} s", file=sys.stderr)
        for name, row_sides in sides.items():
            results: list[dict[str, Metrics]] = [{}, {}]
            for side, side_results in zip(row_sides, results, strict=True):
                for setting, contender in side.items():
                    side_results[setting] = contender.measure(MEASUREMENT_TIMEOUT_SECONDS)
                    contender.stop()
            print_row(name, rows[name].title, *results)


def main() -> None:
    """Parse the command line, prepare the inputs and run the rows."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("corpus", help="a glob of WikiExtractor files")
    parser.add_argument("sst2", type=Path, help="SST-2's training file, with the columns `label` and `text_a`")
    parser.add_argument("rows", nargs="*", help="`tests`, or the names in `build_rows`; all by default")
    parser.add_argument("--size", default="base")
    parser.add_argument("--step-tokens", type=int, default=2**16, help="in a step of pretraining, padding included")
    parser.add_argument("--race-seconds", type=float, default=60)
    parser.add_argument("--compile-timeout", type=float, default=240, help="seconds, for all contenders together")
    arguments = parser.parse_args()
    start = time.monotonic()
    # The contenders share the cores and, while they compile, the GPU's memory.
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="2")
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory), arguments.sst2.absolute(), arguments.size, arguments.step_tokens)
        rows = build_rows(workspace, arguments.race_seconds)
        names = arguments.rows or ["tests", *rows]
        if unknown := set(names) - {"tests", *rows}:
            parser.error(f"there is no row {min(unknown)!r}; choose from tests, {', '.join(rows)}")
        device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        print(f"{device_name}, torch {torch.__version__}, size {arguments.size}\n")
        print("| Work | Who | Result |\n| --- | --- | --- |", flush=True)
        prepare_inputs(workspace, str(Path(arguments.corpus).absolute()))
        print(f"Prepared the inputs in {time.monotonic() - start:.0f} s", file=sys.stderr)
        run_rows(
            {name: row for name, row in rows.items() if name in names}, "tests" in names, arguments.compile_timeout
        )
    print(f"\nFinished in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
