"""ray job submit --working-dir . -- python jobs/train.py JOB [--set key=value ...]"""

import sys

from shardsage.cli import app

app(["train", *sys.argv[1:]], prog_name="shardsage")
