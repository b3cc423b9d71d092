"""ray job submit --working-dir . -- python jobs/embed.py JOB [--run-id ID] [--set key=value ...]"""

import sys

from shardsage.cli import app

app(["embed", *sys.argv[1:]], prog_name="shardsage")
