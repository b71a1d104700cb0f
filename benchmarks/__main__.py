"""python -m benchmarks 'enwiki/*/wiki_*' [CASE...]"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import preparation, pretraining, race, sequences, tuning, vectors
from benchmarks.project import Contender, Contest, FailedError, Project, matrix_rate

CASES = preparation.CASES | pretraining.CASES | tuning.CASES | vectors.CASES | sequences.CASES


def hold(contest: Contest, rounds: int) -> None:
    """Print a Markdown row for us and for each peer at its best setting, whose trial counts as its first round."""

    def measured(name: str, contender: Contender) -> float:
        figure = contender()
        print(f"  {name}: {figure:,.1f} {contest.unit}", file=sys.stderr)
        return figure

    contenders = dict(contest.ours)
    figures = {name: [measured(name, contender)] for name, contender in contenders.items()}
    for peer, settings in contest.peers.items():
        trials = {name: measured(f"{peer}, {name}", contender) for name, contender in settings.items()}
        best = (min if contest.unit == "s" else max)(trials, key=trials.__getitem__)
        contenders[f"{peer} ({best})"], figures[f"{peer} ({best})"] = settings[best], [trials[best]]
    rates = [matrix_rate()] if contest.flops else []
    for _ in range(rounds - 1):
        for name, contender in contenders.items():
            figures[name].append(measured(name, contender))
        rates += [matrix_rate()] if contest.flops else []

    medians, digits = {name: statistics.median(values) for name, values in figures.items()}, int(contest.unit == "s")
    for name, values in figures.items():
        median, power = medians[name], -1 if contest.unit == "s" else 1
        lead = ", ".join(f"{(medians[own] / median) ** power:.2f}x" for own in contest.ours if name not in contest.ours)
        spread = f"{min(values):,.{digits}f} to {max(values):,.{digits}f}" * (len(set(values)) > 1)
        print(f"| {contest.work} | {name} | {median:,.{digits}f} {contest.unit} | {spread} | {lead} |", flush=True)
    if rates:
        rate, spread = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
        shares = ", ".join(f"{medians[own] * contest.flops / 1e9 / rate:.0%}" for own in contest.ours)
        print(f"| {contest.work} | The matrix rate | {rate:,.0f} GFLOP/s | {spread} | {shares} |", flush=True)
    contest.afterwards()


def main() -> None:
    known = [*race.CASES, *CASES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("corpus", help="a glob of WikiExtractor files")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=15, help="that the peer of a race trains for")
    parser.add_argument("--epochs", type=int, default=Project.epochs, help="of word vectors")
    parser.add_argument("--word-sets", nargs="+", default=(), metavar="FILE", help="word pairs or analogies")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work there, and reuse what an earlier run prepared")
    arguments = parser.parse_args()
    if not arguments.corpus or set(arguments.cases) - set(known):
        parser.error(f"give a corpus, and cases among {', '.join(known)}")
    print("| Work | Who | Median | Range | Lead over it |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        project = Project(
            (arguments.keep or Path(folder)).absolute(),
            str(Path(arguments.corpus).absolute()),
            arguments.epochs,
            tuple(arguments.word_sets),
        )
        for case in arguments.cases or known:
            try:
                contest = race.CASES[case](project, arguments.minutes) if case in race.CASES else CASES[case](project)
                hold(contest, arguments.rounds)
            except FailedError as error:
                print(error, file=sys.stderr)
                print(f"| {case} | | failed | | |", flush=True)


main()
