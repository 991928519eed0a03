"""Follows a page of the manual in a shell, as a reader does.

A block of `sh` has commands, and one of `console` has commands after "$ " with their output. In that, "…"
stands for anything, and a last line "^C" interrupts the command. Any other block is a file, which a comment
in its first line names.
"""

import contextlib
import os
import re
import signal
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
_END = "end of the command:"
_SECONDS = 1500
# Times, errors and sizes, and the rule under a table's head.
_VARYING = re.compile(r"\d+\.\d+(e[-+]\d+)?\*?|\d+(,\d{3})+|─+")


@dataclass(frozen=True)
class File:
    name: str
    text: str


@dataclass(frozen=True)
class Command:
    line: str
    shown: str | None = None


def steps_of(page):
    for block in MarkdownIt().parse((ROOT / page).read_text(encoding="utf-8")):
        if block.type != "fence":
            continue
        if block.info == "sh":
            yield from map(Command, block.content.splitlines())
        elif block.info == "console":
            for part in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
                yield Command(*part.split("\n", 1))
        else:
            yield File(block.content.partition("\n")[0].removeprefix("# "), block.content)


def shows(shown, output):
    """Whether the page's text stands for this output."""
    shown, output = (" ".join(_VARYING.sub("#", text).split()) for text in (shown, output))
    return bool(re.fullmatch(".*".join(re.escape(part.strip()) for part in shown.split("…")), output))


class Shell:
    def __init__(self, process, folder):
        self._process, self.folder = process, folder

    def run(self, line, until=None):
        """Gives the exit code and the output. Once the output is `until`, the command gets Ctrl-C."""
        self._process.stdin.write(f'{{ {line}\n}} </dev/null; code=$?; echo "{_END}$code"; (exit $code)\n')
        self._process.stdin.flush()
        output = ""
        for text in self._process.stdout:
            if _END in text:
                rest, _, code = text.partition(_END)
                return int(code), output + rest
            output += text
            if until and shows(until, output):
                os.killpg(self._process.pid, signal.SIGINT)
                until = None
        raise AssertionError(f"the shell ended during {line}\n{output}")

    def follow(self, steps):
        """Each command must succeed, unless the page goes on to show its exit code."""
        steps = list(steps)
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            if isinstance(step, File):
                (self.folder / step.name).write_text(step.text, encoding="utf-8")
                continue
            shown, interrupted, _ = ("…" if step.shown is None else step.shown).partition("^C")
            code, output = self.run(step.line, until=shown if interrupted else None)
            assert code == 0 or getattr(following, "line", "") == "echo $?", f"{step.line}\n{output}"
            assert shows(shown, output) and "Traceback" not in output, f"{step.line}\n{output}"


@contextlib.contextmanager
def shell(folder, environment):
    with subprocess.Popen(
        ["bash"],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
    ) as process:
        watchdog = threading.Timer(_SECONDS, os.killpg, (process.pid, signal.SIGKILL))
        watchdog.start()
        try:
            opened = Shell(process, folder)
            opened.run("trap : INT")
            yield opened
        finally:
            watchdog.cancel()
            os.killpg(process.pid, signal.SIGKILL)
