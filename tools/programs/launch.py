"""`launch.py SETUP SCRIPT ARGS...` runs the code SETUP and then the script, and explains its jobs.

Some programs take their data set and sizes from a module that their users are told to edit. SETUP
makes those settings in memory, so that the checkout stays as it is.
"""

import gc
import os
import runpy
import sys


def main() -> None:
    _, setup, *sys.argv = sys.argv
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    exec(setup, {})
    runpy.run_path(sys.argv[0], run_name="__main__")

    from tf_flowext._src.jobs.run.job import Job

    for job in [each for each in gc.get_objects() if type(each) is Job]:
        for fusion in job.explain().fusions:
            print(f"{job.name}: {fusion}")


if __name__ == "__main__":
    main()
