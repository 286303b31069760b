"""Checks maths answers with math-verify, in a process of its own that runs this file.

A model can write a number that takes for ever to compute. math-verify's own time-outs are Python signal handlers, which
work only in the main thread and can't end arithmetic in C. They also follow the clock, and so a machine's load.
"""

import json
import logging
import re
import signal
import subprocess
import sys
import weakref
from functools import lru_cache
from typing import Any

log = logging.getLogger("plait")

CPU_SECONDS = 5.0
_IS_PROSE = re.compile(r"\\boxed|(?<!\\)\$.*\$|\\[(\[]|(?<![\\{\w])[A-Za-z]{3,} [A-Za-z]{2,} ", re.DOTALL)
"""Any other right answer is a bare formula, which math-verify wouldn't find without marks around it."""
_FINAL_NUMBER = re.compile(r"####\s*(\$?-?[\d.,/]+)\s*\Z")


class MathChecker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def __call__(self, right: str, reply: str) -> bool:
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        print(json.dumps([right, reply, CPU_SECONDS]), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            if (verdict := json.loads(line)) is None:
                log.warning("math-verify finds no answer in %r, so no completion can match it.", right[-200:])
            return bool(verdict)
        self._process, status = None, process.wait()
        self._end()
        if status != -signal.SIGPROF:
            raise RuntimeError(f"the process that runs math-verify has ended with status {status}")
        log.warning("An answer counts as wrong, since it takes over %g s to check: %r", CPU_SECONDS, reply[-200:])
        return False

    def _start(self) -> "subprocess.Popen[str]":
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        self._end = weakref.finalize(self, _end, process)
        return process


def _end(process: "subprocess.Popen[str]") -> None:
    with process:
        process.kill()


def _serve() -> None:
    """Answers each line of standard input, which closes when the parent ends."""
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):  # a scheduler signals every process
        signal.signal(number, signal.SIG_IGN)
    verdicts, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)  # it warns that its time-outs are off
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    forms = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]

    @lru_cache(maxsize=1024)
    def answer_in(text: str) -> Any:
        return parse(text, forms, parsing_timeout=None)

    answer_in(r"\boxed{\frac{1}{2}}")  # the first call builds the parser
    for line in sys.stdin:
        right, reply, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal has no handler, and so ends the process
        expected = answer_in(right if _IS_PROSE.search(right) else rf"\boxed{{{right}}}")
        given = answer_in(found[1] if (found := _FINAL_NUMBER.search(reply)) else reply)
        verdict = bool(verify(expected, given, timeout_seconds=None)) if expected else None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    _serve()
