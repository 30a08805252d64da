import subprocess
import sys

# Every collection hands the GIL to a thread whose stack keeps changing.
WATCHER = """
import gc, random, sys, threading, time
from raytrain.launch.failures import place_of

def descend(depth):
    return depth and random.choice([descend, aside])(depth - 1)

def aside(depth, first=1, second=2):
    return sum(descend(each) for each in [depth])

def train():
    while True:
        descend(random.randrange(40))

sys.setswitchinterval(1e-5)
(thread := threading.Thread(target=train, daemon=True)).start()
gc.callbacks.append(lambda *_: threading.get_ident() == thread.ident or time.sleep(1e-4))
gc.set_threshold(1)
print(*{place_of(thread.ident).split()[0] for _ in range(1000) if not time.sleep(1e-4)})
gc.disable()
"""


def test_reading_a_running_threads_place_survives_garbage_collections():
    result = subprocess.run([sys.executable, "-c", WATCHER], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()
