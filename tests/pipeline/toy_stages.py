"""A user's own stages, copied into each test's project."""

import importlib
import os
import signal
import threading
import time
from pathlib import Path
from typing import Annotated, Literal

from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from pipeline.errors import UserError
from pipeline.options import DeviceResources, Files, Incidental, Input, Options
from pipeline.stage import Prediction, Result, Stage

HERE = Path(__file__).parent
MEETING = threading.Barrier(2)


class Source(Files):
    column: str = "text"


class Read(Stage):
    gives = ("text",)
    seeded = False
    sources: list[Source]

    def preflight(self, files):
        if any(file.size == 0 for source in self.sources for file in files(source)):
            raise UserError("a file is empty")

    def run(self, context):
        text = "".join(Path(file.path).read_text() for source in self.sources for file in context.files(source))
        lines = text.splitlines()
        kept = [line for line in lines if line]
        context.output.write("text.txt", "\n".join(kept).encode())
        if (HERE / "meddle").exists():
            (HERE / "data/a.txt").write_text("edited meanwhile")
        counts = {"rows_in": len(lines), "rows_out": len(kept), "dropped_blank": len(lines) - len(kept)}
        return Result(counts, headline=["rows_out"])


class Schedule(Options):
    rate: float = 0.001
    shape: Literal["linear", "cosine"] = "linear"
    log_every: Annotated[int, Incidental()] = 10


class Shout(Stage):
    gives = ("text",)
    text: Annotated[str, Input("text")]
    marks: int = 1
    word: str = "yes"
    schedule: Schedule = Schedule()

    def run(self, context):
        text = context.inputs[self.text].folder.read("text.txt").decode()
        context.output.write("text.txt", (text.upper() + "!" * self.marks).encode())
        return Result()

    def inspect(self, request):
        yield Text(request.inputs[self.text].folder.read("text.txt").decode())
        yield Text(f"[bold]{request.rows} {request.split} {request.step} {self.marks}")

    def predict(self, artifact, texts, options):
        return (Prediction(text.upper() + "!" * self.marks, {"text": text, **options}) for text in texts)

    def export(self, artifact, destination, options):
        destination.write("text.txt", artifact.folder.read("text.txt"))
        if options.keys() != {"times"}:
            raise UserError("give times")
        destination.write("text.txt", artifact.folder.read("text.txt") * options["times"])


class Measure(Stage):
    gives = ("number",)
    text: Annotated[str, Input("text")]

    def run(self, context):
        size = len(context.inputs[self.text].folder.read("text.txt"))
        context.output.write_json("deep/size.json", size)
        context.attachments.write("plots/size.txt", b"#" * size)
        metrics = {"accuracy": 0.8614, "undefined": float("nan")}
        return Result({"size": size}, metrics, {"accuracy": (0.847, 0.874)}, ["size", "accuracy"], ["Mind [this]."])


class Train(Stage):
    """Six steps, with a checkpoint at every second one. A file beside the spec makes it fail or stop at step 3."""

    resources: Annotated[DeviceResources, Incidental()] = DeviceResources()

    def run(self, context):
        first = next((work.read_json("step") for work in context.earlier_work if work.has("step")), 0) + 1
        for step in range(first, 7):
            context.reporter.metrics(step, {"loss": 1 / step})
            if step % 2 == 0:
                context.work.write_json("step", step)
            if step == 3 and (HERE / "fail").exists():
                raise UserError("told to fail")
            if step == 3 and (HERE / "stop").exists():
                os.kill(os.getpid(), signal.SIGINT)
                threading.Event().wait()
        context.output.write("model", b"weights")
        return Result({"first": first, "earlier": len(context.earlier_work)}, {"loss": 0.125})


class Meet(Stage):
    """Says whether another one ran at the same time."""

    tag: str
    patience: float = 30

    def run(self, context):
        try:
            MEETING.wait(self.patience)
        except threading.BrokenBarrierError:
            return Result({"met": 0})
        return Result({"met": 1})


class Leak(Stage):
    def run(self, context):
        return Result({"rows_in": 10, "rows_out": 7, "dropped_short": 2})


class Import(Stage):
    module: str

    def run(self, context):
        MEETING.wait(30)
        time.sleep(0.1 * self.module.count("."))
        return Result({"value": importlib.import_module(self.module).VALUE})


class Join(Stage):
    """A model of two columns. A file beside the spec makes it refuse the question `last`."""

    not_served = ("spare/*",)

    glue: str = "+"

    def run(self, context):
        context.output.write("deep/glue", self.glue.encode())
        context.output.write("spare/glue", b"")
        return Result()

    def input_example(self, artifact):
        return {"question": "a", "context": "b"}

    def predict(self, artifact, texts, options):
        glue = artifact.folder.read("deep/glue").decode()
        for text in texts:
            if text[0] == "last" and (HERE / "fail").exists():
                raise UserError("told to fail")
            yield Prediction("", {"joined": glue.join(text), **options})


class Quote(Stage):
    """Shows its words wherever a stage can."""

    text: Annotated[str, Input("text")]
    words: str

    def run(self, context):
        words = self.words
        with context.figure(words.replace("/", "")[:60]) as figure:
            figure.subplots().plot([1, 2])
        metrics = {words: 0.9, f"baseline_{words}": 0.8, "difference": 0.1, "p_value": 0.02}
        intervals = {key: (value - 0.03, value + 0.03) for key, value in metrics.items() if key != "p_value"}
        return Result({"rows_in": 4, "rows_out": 3, f"dropped_{words}": 1}, metrics, intervals, [words], [words])

    def inspect(self, request):
        table = Table(self.words, "b", title=self.words)
        table.add_row(Text(self.words, "red"), "好评")
        yield from (table, self.words, Text(self.words, "link http://127.0.0.1:9/"), Panel(Text(self.words)))
