"""Finds the manual's examples, and runs them as a reader would."""

import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_page(page):
    return (ROOT / page if page == "README.md" else ROOT / "docs" / page).read_text()


def list_code_blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def find_code_block(page, substring):
    (found,) = [text for _, text in list_code_blocks(page) if substring in text]
    return found


def run_python(directory, *arguments):
    process = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_commands(directory, text):
    """Runs each line's `t2da`, and returns what they printed."""
    return [run_python(directory, "-m", *shlex.split(line, comments=True)) for line in text.splitlines()]


@contextmanager
def start_server(directory, command):
    """Runs a `t2da serve` command on a free port, and yields that port."""
    arguments = [sys.executable, "-m", *shlex.split(command, comments=True), "--port", "0"]
    with subprocess.Popen(arguments, cwd=directory, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(re.search(r"http://127\.0\.0\.1:(\d+)", server.stdout.readline())[1])
        finally:
            server.terminate()
