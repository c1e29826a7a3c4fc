"""Goes round the cases of a workload, so that a drift in the machine's speed hits all of them alike."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from harness.spec import scratch

TURN_LIMIT_S = 60
EXIT_LIMIT_S = 5
SAMPLE_S = 0.2
NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
}
# A case reaches nothing but the workload's own server. By default, `datasets` reports each load to its makers.
ENVIRONMENT = NO_TELEMETRY | {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HOME": str(scratch("huggingface")),
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "no_proxy": "127.0.0.1",
    "NO_PROXY": "127.0.0.1",
}


class TurnFailed(Exception):
    pass


class Player:
    """The process of one case, with its workers. Between turns they are stopped, so that none can poll."""

    def __init__(self, workload, case, environment):
        self._workload, self._case, self._environment = workload, case, environment
        self._process = None
        self._log = scratch("logs") / (re.sub(r"\W+", "-", f"{workload.key} {case.name}") + ".log")

    def turn(self, quick):
        if self._process is None:
            self._start()
            if not self._case.cold:
                self._ask("warm-up")
        self._signal(signal.SIGCONT)
        figures = self._ask("quick" if quick else "full")
        if self._case.cold:
            self.close()
        else:
            self._signal(signal.SIGSTOP)
        return figures

    def close(self):
        if self._process is None:
            return
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_LIMIT_S)
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._process.stdout.close()
        self._process = None

    def _start(self):
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "harness.child", self._workload.key, self._case.name],
                cwd=Path(__file__).parent.parent,
                env=os.environ | self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                process_group=0,
            )

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _ask(self, command):
        with contextlib.suppress(BrokenPipeError):  # its death shows below
            print(command, file=self._process.stdin, flush=True)
        deadline, peak = time.monotonic() + TURN_LIMIT_S, 0.0
        while not select.select([self._process.stdout], [], [], SAMPLE_S)[0] and self._process.poll() is None:
            if time.monotonic() > deadline:
                raise TurnFailed(f"no answer in {TURN_LIMIT_S} s")
            if self._workload.watch_memory:
                peak = max(peak, self._megabytes())
        if self._process.poll() is not None or not (line := self._process.stdout.readline()):
            raise TurnFailed(f"exit status {self._process.wait()}")
        answer = json.loads(line)
        if "error" in answer:
            print(answer["traceback"], file=sys.stderr)
            raise TurnFailed(answer["error"])
        if self._workload.watch_memory:
            return answer["figures"] | {"peak MB": max(peak, self._megabytes())}
        return answer["figures"]

    def _megabytes(self):
        """The proportional set size of the process tree, which counts a shared page once."""
        total = 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            for process in root, *root.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
        return total / 1e6

    def printed(self):
        return self._log.read_text(errors="replace")[-2000:].strip()


def take_turns(workload, cases, rounds, quick):
    """For each case's name, `{"rounds": [figures, ...]}` or `{"error": reason}`."""
    # Ours and the floors go first, so that the turns which most targets compare lie close together.
    cases = sorted(cases, key=lambda case: case.is_peer)
    outcomes = {case.name: {"rounds": []} for case in cases}
    with contextlib.ExitStack() as stack:
        environment = ENVIRONMENT | (stack.enter_context(workload.prepared(quick)) or {})
        environment["BENCH_FOLDER"] = stack.enter_context(tempfile.TemporaryDirectory(dir=scratch()))
        players = {case.name: Player(workload, case, environment) for case in cases}
        for player in players.values():
            stack.callback(player.close)
        for number in range(rounds):
            print(f"{workload.label}: round {number + 1} of {rounds}", file=sys.stderr, flush=True)
            for case in cases:
                if "error" in outcomes[case.name] or number >= (case.most_rounds or rounds):
                    continue
                try:
                    outcomes[case.name]["rounds"].append(players[case.name].turn(quick))
                except TurnFailed as failure:
                    print(f"{workload.label} {case.name} FAILED: {failure}", file=sys.stderr, flush=True)
                    outcomes[case.name] = {"error": str(failure)}
                    players[case.name].close()
    for case in cases:
        if (not case.is_peer or "error" in outcomes[case.name]) and (printed := players[case.name].printed()):
            print(f"{workload.label} {case.name} printed:\n{printed}", file=sys.stderr)
    return outcomes
