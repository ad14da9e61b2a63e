"""Time Chunkwright against its peers, or against another checkout of itself."""

import argparse
import compileall
import importlib
import json
import os
import pkgutil
import statistics
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import parts, tables
from benchmarks.fields import FIELDS
from benchmarks.harness import CORES, DATA, OURS, ROWS
from benchmarks.worker import ROOT, Worker, importing


def main():
    names = [module.name for module in pkgutil.iter_modules(parts.__path__)]
    for name in sorted(names, key=lambda name: name != "main"):
        importlib.import_module(f"{parts.__name__}.{name}")
    options = parse_arguments()
    if options.list:
        for row in ROWS.values():
            marks = " (slow)" * row.slow + " (--against)" * row.against
            print(f"{row.part:<9}{row.name:<22}{row.title(row.variants[0])}{marks}")
        return 0
    chosen = choose(options)
    os.environ.update(BENCH_RUNS=str(options.runs), BENCH_SHRINK=str(options.shrink))
    context = {
        "began": datetime.now(UTC).isoformat(timespec="seconds"),
        "checkout": ready(options.checkout),
        "against": options.against and ready(options.against),
        "cores": CORES,
        "shrink": options.shrink,
    }
    measure = prepare if options.prepare else compare if options.against else race
    options.json.parent.mkdir(parents=True, exist_ok=True)
    results, failed, began = [], [], time.monotonic()
    for row, variants in chosen:
        try:
            for variant, figures in measure(row, variants, options):
                result = {"part": row.part, "row": row.name, "variant": variant}
                result |= {"title": row.title(variant), **figures}
                results.append(result)
                with options.json.open("a") as file:
                    print(json.dumps(context | result), file=file)
                print(f"[{time.monotonic() - began:4.0f} s] {tables.line(result)}", flush=True)
        except ChildProcessError as error:
            failed.append(row.name)
            print(f"{row.name} failed: {error}", flush=True)
    print(tables.markdown(results))
    return f"These rows failed: {', '.join(failed)}" if failed else 0


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a part, a row, or ROW:VARIANT (default: all)")
    add("--list", action="store_true", help="list the parts and rows")
    add("--slow", action="store_true", help="include the slow rows")
    add("--runs", type=positive, default=5, metavar="N", help="of each contender (default: 5)")
    add("--against", type=checkout, metavar="PATH", help="race that checkout, and no peers")
    add("--checkout", type=checkout, default=ROOT, metavar="PATH", help="measure that, not this")
    add("--prepare", action="store_true", help="only build the inputs")
    add("--shrink", type=positive, default=1, metavar="N", help="try rows on 1/N of the input")
    add("--json", type=Path, default=DATA / "results.jsonl", help="default: %(default)s")
    return parser.parse_intermixed_args()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def checkout(text):
    if not Path(text, "src", "chunkwright").is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no src/chunkwright")
    return Path(text).resolve()


def choose(options):
    """The rows that the command line asks for, each with its variants."""

    def usual(rows):
        if not options.against:
            return [(row, row.variants) for row in rows if options.slow or not row.slow]
        return [
            (row, FIELDS[:1] if row.variants == FIELDS else row.variants)
            for row in rows
            if row.against
        ]

    chosen = []
    for word in options.names:
        name, _, wanted = word.partition(":")
        if row := ROWS.get(name):
            variants = [each for each in row.variants if wanted in ("", str(each))]
            if not variants:
                sys.exit(f"{name} has no variant {wanted!r}. It has {row.variants}.")
            if options.against and row.is_survey:
                sys.exit(f"{name} is no race, so --against cannot run it. Use --checkout.")
            chosen.append((row, variants))
        elif part := [row for row in ROWS.values() if row.part == word]:
            chosen += usual(part) or sys.exit(f"{word} has no usual rows here. See --list.")
        else:
            sys.exit(f"There is no row or part {word!r}. See --list.")
    return chosen or usual(ROWS.values())


def ready(checkout):
    """Compile a checkout, so that no timed process has to. Print and return what it is."""
    compileall.compile_dir(checkout / "src", quiet=2)
    commit, version = (
        subprocess.run(
            words, cwd=checkout, env=importing(checkout), capture_output=True, text=True
        ).stdout.strip()
        for words in (
            ["git", "describe", "--always", "--dirty"],
            [sys.executable, "-m", "chunkwright", "--version"],
        )
    )
    description = f"{checkout} at {commit}: {version}"
    print(description, flush=True)
    return description


def race(row, variants, options):
    with Worker(row, options.checkout, with_peers=True) as worker:
        for variant in variants:
            yield variant, worker.ask("measure", variant)


def compare(row, variants, options):
    """Time our side alone in two checkouts, which take turns to go first."""
    with (
        Worker(row, options.checkout, with_peers=False) as ours,
        Worker(row, options.against, with_peers=False) as theirs,
    ):
        workers = [(OURS, ours), (str(options.against), theirs)]
        for variant in variants:
            for _, worker in workers:
                worker.ask("prepare", variant)
            times = {name: [] for name, _ in workers}
            for number in range(options.runs):
                for name, worker in workers[:: -1 if number % 2 else 1]:
                    times[name].append(worker.ask("time ours", variant))
            seconds = {name: statistics.median(each) for name, each in times.items()}
            best = min(times[str(options.against)]) / min(times[OURS])
            note = f"{tables.ratio(best)} by the best runs"
            yield variant, {"seconds": seconds, "runs": times, "note": note}


def prepare(row, variants, options):
    if not row.is_survey:
        with Worker(row, options.checkout, with_peers=False) as worker:
            for variant in variants:
                worker.ask("prepare", variant)
        print(f"{row.name} is ready", flush=True)
    return ()


if __name__ == "__main__":
    sys.exit(main())
