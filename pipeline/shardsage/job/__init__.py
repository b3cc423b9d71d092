"""The job file: its typed form and how it is read."""

from shardsage.job.load import JobLike, load_job
from shardsage.job.schema import Job
from shardsage.job.tables import EdgeTable, LabelTable, NodeTable

__all__ = ["EdgeTable", "Job", "JobLike", "LabelTable", "NodeTable", "load_job"]
