"""Check random networks. Exits with 1 if any check fails."""

import argparse
import os
import sys
import time
from functools import partial

from tests.differential.campaign import run_campaign
from tests.differential.checks import CHECKS, missing_for
from tests.differential.ops import OPS


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    parser.add_argument("--networks", type=int, default=100, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first one's seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="just these networks")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--checks", nargs="+", default=[""], help=f"parts of names among: {', '.join(CHECKS)}")
    parser.add_argument("--without", nargs="+", default=[], choices=OPS, metavar="OP", help="ops to leave out")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures of each kind to shrink and print")
    given = parser.parse_args(arguments)

    wanted = [name for name in CHECKS if any(part in name for part in given.checks)]
    left_out = {name: missing for name in wanted if (missing := missing_for(name))}
    seeds = given.seeds or range(given.first, given.first + given.networks)
    if not (names := [name for name in wanted if name not in left_out]) or not seeds or given.jobs < 1:
        parser.error(f"there is nothing to run{f'; missing: {left_out}' if left_out else ''}")
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")  # for the workers
    start = time.monotonic()
    tally = run_campaign(seeds, names, tuple(given.without), given.jobs, given.shrink, partial(print, flush=True))
    print(tally)
    for name, missing in left_out.items():
        print(f"LEFT OUT {name}, for want of {', '.join(missing)}")
    seconds = time.monotonic() - start
    print(f"{len(seeds)} networks in {seconds:.0f} s with {given.jobs} jobs: {seconds / len(seeds):.2f} s a network")
    return int(bool(tally.problems()))


if __name__ == "__main__":
    sys.exit(main())
