"""A process in which one row runs, on the checkout and in the environment that it is given."""

import functools
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import OURS, ROWS

ROOT = Path(__file__).parents[1]


class Worker:
    """The parent's end. Requests and answers are lines of JSON."""

    def __init__(self, row, checkout, *, with_peers):
        python = Path(sys.executable)
        if with_peers and row.environment:
            python = Path(sys.prefix).parent / row.environment / "bin" / "python"
        if not python.exists():
            raise ChildProcessError(f"there is no {python}. `make bench` builds it")
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", row.function.__module__, row.name],
            cwd=ROOT,
            env=importing(checkout),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, action, variant):
        """Have it "prepare" the inputs, "measure" the whole row, or "time ours" once."""
        print(json.dumps([action, variant]), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        raise ChildProcessError("its process ended with the error above")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.__exit__(*error)


def importing(checkout):
    """The environment in which Python imports Chunkwright from that checkout."""
    return os.environ | {"PYTHONPATH": str(checkout / "src")}


def serve(module, name):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a peer prints must not pass for an answer.
    importlib.import_module(module)
    row = ROWS[name]
    race = functools.lru_cache(maxsize=1)(row)
    for request in sys.stdin:
        action, variant = json.loads(request)
        if row.is_survey:
            answer = {"columns": row(variant)}
        elif action == "prepare":
            answer = list(race(variant).contenders)
        elif action == "time ours":
            answer = race(variant).time(OURS)
        else:
            answer = race(variant).run()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
