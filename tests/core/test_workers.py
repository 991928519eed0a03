"""Workers that start workers."""

import subprocess
import sys

import psutil

PROGRAM = """
from tflgpu_core.workers import _launcher
from tflgpu_core.workers.worker import Worker, preload

INNER = "(lambda os, sys: ('colorsys' in sys.modules, os.environ['MARK']))(*map(__import__, ['os', 'sys']))"
NESTED = "__import__('tflgpu_core.workers.worker').workers.worker.call_in_worker(60, eval, {!r}, {{}})".format

preload("colorsys")
with Worker(NESTED(INNER), 60, {"MARK": "outer's"}) as outer:
    print(outer.call(eval, {}))
    _launcher.launcher.stop()
    print(outer.call(eval, {}))
"""

KILLED = """
from tflgpu_core.errors import StageError
from tflgpu_core.workers.worker import call_in_worker, preload

preload("colorsys")
inner = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
outer = f'''
import os, threading, time
from tflgpu_core.workers.worker import call_in_worker
threading.Thread(target=call_in_worker, args=(600, exec, {inner!r}, {{}})).start()
while not (os.path.exists("pid") and os.path.getsize("pid")):
    time.sleep(0.01)
os.abort()
'''
try:
    call_in_worker(60, exec, outer, {})
except StageError as end:
    print(end.status)
"""


def printed(program, folder):
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_an_inner_worker_shares_the_launcher_while_there_is_one_and_has_its_parent_s_environment(tmp_path):
    assert printed(PROGRAM, tmp_path) == ["""(True, "outer's")""", """(False, "outer's")"""]


def test_an_inner_worker_ends_with_its_parent(tmp_path):
    assert printed(KILLED, tmp_path) == ["crashed"]
    pid = int((tmp_path / "pid").read_text())
    _, alive = psutil.wait_procs([each for each in psutil.process_iter() if each.pid == pid], timeout=60)
    assert not alive
