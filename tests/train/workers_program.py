"""Two workers run `tf-flowext train`, and one is killed. Run it only in a network of its own."""

import sys
import time
from pathlib import Path

from tests import workers
from tests.placement.admission_program import connects

if __name__ == "__main__":
    folder, command = Path(sys.argv[1]), ["-m", "tf_flowext", *sys.argv[2:]]
    first, second = (workers.start(index, *command) for index in range(2))
    while not (folder / "two/checkpoints/checkpoint").exists():
        assert first.poll() is None and second.poll() is None
        time.sleep(0.01)
    for port in workers.PORTS:
        assert connects("127.0.0.1", port, seconds=5) and not connects("127.0.0.3", port)
    second.kill()
    second.wait()
    assert first.wait(60) == 1
    workers.finish(*command)
