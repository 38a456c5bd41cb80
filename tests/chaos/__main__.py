"""Runs an experiment and prints its verdict. The exit status is 0 if it went as it should."""

import argparse
import dataclasses
import logging
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from chaos.experiment import FULL, LASTING, SHORT, SHORT_ROLLOUT, Experiment
from chaos.sabotage import CAUGHT_AS

_LONGEST_SECONDS = 20 * 60
_SHOWN = 5


def say(line):
    print(line, flush=True)


def conduct(plan, seed, keep, without=""):
    home = Path(tempfile.mkdtemp(prefix="fanfold-chaos-"))
    logging.basicConfig(filename=home / "client.log", format="%(asctime)s %(message)s", force=True)
    say(f"Seed {seed}{without and ', without the '}{without}. Logs are in {home}")
    signal.alarm(_LONGEST_SECONDS)
    experiment = Experiment(plan, seed, home, without, say).run()
    for name, figure in experiment.figures.items():
        say(f"  {name}: {figure}")
    kinds = Counter(problem.kind for problem in experiment.problems)
    for kind, count in kinds.items():
        say(f"{kind.upper()}: {count}")
        for problem in [one for one in experiment.problems if one.kind == kind][:_SHOWN]:
            say(f"  {problem.text}")
    as_it_should = CAUGHT_AS[without] in kinds if without else not kinds
    verdicts = (f"MISSED: no {without}", f"Caught: no {without}") if without else ("FAILED", "Passed")
    say(f"{verdicts[as_it_should]}, with seed {seed}.\n")
    if as_it_should and not keep:
        shutil.rmtree(home)
    return as_it_should


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--short", action="store_true", help="the version that the tests run")
    parser.add_argument("--rollout", action="store_true", help="the short version, with an incompatible rollout")
    parser.add_argument("--lasting", action="store_true", help="only the faults that stay until they are lifted")
    parser.add_argument("--without", nargs="*", choices=CAUGHT_AS, help="take out these safeguards in turn, or all")
    parser.add_argument("--keep", action="store_true", help="keep the logs of an experiment that passed")
    options = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, lambda number, _: sys.exit(f"Ended by {signal.Signals(number).name}."))
    if options.without is None:
        plan = SHORT_ROLLOUT if options.rollout else SHORT if options.short else LASTING if options.lasting else FULL
        return conduct(plan, options.seed, options.keep)
    verdicts = []
    for without in options.without or CAUGHT_AS:
        plan = dataclasses.replace(SHORT_ROLLOUT if without == "routing" else SHORT, patience=15)
        verdicts.append(conduct(plan, options.seed, options.keep, without))
    return all(verdicts)


sys.exit(not main())
