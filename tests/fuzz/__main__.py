"""Fuzz the parsers: each input must give the right data or a clear error, in little time and memory.

python -m tests.fuzz --seconds 180              # a long run of all targets, from a random seed
python -m tests.fuzz states --seed 71 --cases 1   # one case again
"""

import argparse
import random

from tests.fuzz.supervisor import TARGETS, supervise

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
parser.add_argument("--seconds", type=float, default=180, help="shared among the targets")
parser.add_argument("--cases", type=int, default=10**9, help="at most, for each target")
parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="of the first case")
arguments = parser.parse_args()

failed = False
for target in arguments.targets:
    seconds = arguments.seconds / len(arguments.targets)
    outcomes, faults = supervise(target, range(arguments.seed, arguments.seed + arguments.cases), seconds)
    print(f"{target}: {outcomes.total()} cases from seed {arguments.seed}: {dict(outcomes)}", *faults, sep="\n")
    failed |= bool(faults)
raise SystemExit(failed)
