"""Check many networks, shrink the failures, and count what happened."""

import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from tests.differential.checks import Verdict, judge
from tests.differential.generator import generate
from tests.differential.shrinking import shrink, simplifications
from tests.differential.workers import Lost, results_of

MAX_UNCOMPARED = 0.3  # the share of refused and skipped networks past which a check says too little
_MIN_SAMPLE = 30
_PATIENCE = 900
_OUTCOMES = ("agreed", "refused", "skipped", "failed")


class Checked(NamedTuple):
    check: str
    verdict: Verdict
    seconds: float = 0.0


def check_network(seed, without, names):
    case = generate(seed, without).case()
    for name in names:
        start = time.process_time()
        yield Checked(name, judge(name, case), time.process_time() - start)


def shrunk_failure(network, name, kind):
    """Return the smallest network that fails the check in the same way, and its failure, as text."""
    case = shrink(network, lambda case: judge(name, case).kind == kind).case()
    return f"=== {name}, seed {network.seed}: {judge(name, case).detail}\n{case}\n"


def shrink_network(seed, without, name, kind):
    yield shrunk_failure(generate(seed, without), name, kind)


def try_to_crash(seed, network, name):
    """Announce each simpler network before checking it. If the process dies, the last one takes this one's place."""
    for simpler, case in simplifications(network, set()):
        yield simpler
        judge(name, case)
    yield f"=== {name}, seed {seed}: the process dies\n{network.case()}\n"


class Tally:
    def __init__(self):
        self.outcomes, self.notes = defaultdict(Counter), defaultdict(Counter)  # by check
        self.seconds, self.failures = Counter(), defaultdict(list)  # the seeds, by check and kind

    def add(self, seed, checked):
        name, verdict, seconds = checked
        self.outcomes[name][verdict.outcome] += 1
        self.notes[name].update(verdict.notes)
        self.seconds[name] += seconds
        if verdict.outcome == "failed":
            self.failures[name, verdict.kind].append(seed)

    def problems(self):
        found = [
            f"{name}, {kind}: {len(seeds)} networks, such as {' '.join(map(str, seeds[:12]))}"
            for (name, kind), seeds in sorted(self.failures.items())
        ]
        for name, counts in self.outcomes.items():
            uncompared = counts["refused"] + counts["skipped"]
            if counts.total() >= _MIN_SAMPLE and uncompared > MAX_UNCOMPARED * counts.total():
                found.append(f"{name}: {uncompared} of {counts.total()} networks were refused or skipped")
        return found

    def __str__(self):
        lines = [f"{'Check':22}{''.join(f'{each:>8}' for each in _OUTCOMES)}  CPU seconds a network"]
        for name, counts in self.outcomes.items():
            cells = "".join(f"{counts[each]:8}" for each in _OUTCOMES)
            lines.append(f"{name:22}{cells}  {self.seconds[name] / counts.total():.2f}")
        for name, notes in self.notes.items():
            lines += [f"{count:6} {name}, {note}" for note, count in sorted(notes.items())]
        return "\n".join(lines + [f"FAILED {problem}" for problem in self.problems()])


def run_campaign(seeds, names, without=(), jobs=1, shrinks=3, show=print):
    """Return the `Tally`. Of each kind of failure, `shrinks` networks are shrunk and shown as they come."""
    tally, done, suspects = Tally(), Counter(), {}
    tasks = deque((check_network, seed, without, tuple(names)) for seed in seeds)
    for task, result in results_of(tasks, jobs, _PATIENCE):
        function, seed, _, *rest = task
        if function is shrink_network:
            show(f"=== {rest[0]}, seed {seed}: while shrinking, {result.how}\n" if isinstance(result, Lost) else result)
        elif function is try_to_crash:
            if isinstance(result, Lost):
                network = suspects.pop(task, None)
                if network is None:
                    show(f"=== {rest[0]}, seed {seed}: while shrinking, {result.how}\n")
                else:
                    tasks.appendleft((try_to_crash, seed, network, *rest))
            elif isinstance(result, str):
                show(result)
            else:
                suspects[task] = result
        elif isinstance(result, Lost):
            name, *later = names[done[seed] :]
            done[seed] += 1
            tally.add(seed, Checked(name, Verdict("failed", result.how)))
            if result.crashed and len(tally.failures[name, result.how]) <= shrinks:
                tasks.appendleft((try_to_crash, seed, generate(seed, without), name))
            if later:
                tasks.appendleft((check_network, seed, without, tuple(later)))
        else:
            done[seed] += 1
            tally.add(seed, result)
            kind = result.verdict.kind
            if result.verdict.outcome == "failed" and len(tally.failures[result.check, kind]) <= shrinks:
                tasks.appendleft((shrink_network, seed, without, result.check, kind))
    return tally
