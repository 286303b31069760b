"""`make test-gpu`: the gpu tests within a time limit, on a machine that may have no network."""

import argparse
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from tests.support import wheels

ROOT = Path(__file__).parents[2]
SECONDS_FOR_A_TEST = 180


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__, epilog="The rest goes to pytest.")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-results")
    parser.add_argument("--seconds", type=float, default=900, help="for all, installing included")
    given, for_pytest = parser.parse_known_args()
    is_late = threading.Event()
    (timer := threading.Timer(given.seconds, is_late.set)).daemon = True
    timer.start()

    import torch

    if not torch.cuda.device_count():
        sys.exit("torch sees no GPU here. Without one, `make test` runs these tests on the emulator.")
    path = [ROOT / "src", ROOT, wheels.install_missing(), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONUNBUFFERED": "1"}
    environment.setdefault("OMP_NUM_THREADS", "1")  # or each of the jobs that run side by side would take all cores
    # An image may come without bytecode and be read-only, and then every rank would compile torch anew.
    environment.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / "build/pycache"))
    given.results.mkdir(parents=True, exist_ok=True)
    log, report = given.results / "tests.log", given.results / "tests.jsonl"
    workers = max(1, min(14, len(os.sched_getaffinity(0)) - 2))
    which = ["-m=gpu", "--override-ini=testpaths=tests/gpu"]
    in_order = [f"-n={workers}", "--maxschedchunk=1", f"--timeout={SECONDS_FOR_A_TEST}"]
    reporting = ["-v", "-rs", f"--report-log={report.resolve()}"]
    command = [sys.executable, "-m", "pytest", *which, *in_order, *reporting, *for_pytest]
    with log.open("w", buffering=1) as file:
        print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}", file=file)
        code = run(command, environment, [file, sys.stdout], is_late)
    print(f"Results are in {log}, and with tracebacks in {report}.")
    sys.exit(f"The tests were stopped after {given.seconds:g} seconds." if is_late.is_set() else code)


def run(command, environment, outputs, is_late):
    """Ctrl-C makes pytest give its summary. Whatever hangs in a kernel after that is killed."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, **options)

    def stop():
        is_late.wait()
        os.killpg(process.pid, signal.SIGINT)
        threading.Event().wait(15)
        os.killpg(process.pid, signal.SIGKILL)

    threading.Thread(target=stop, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: is_late.set())
    for line in process.stdout:
        for output in outputs:
            print(line, end="", file=output, flush=True)
    return process.wait()


if __name__ == "__main__":
    main()
