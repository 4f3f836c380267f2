"""Know in seconds whether a PyTorch training job will survive an epoch, and if not, why."""

from preflight._api import bench, check, run
from preflight._errors import ConfigError, PreflightError
from preflight._report.finding import Finding
from preflight._report.report import Report

__all__ = ["ConfigError", "Finding", "PreflightError", "Report", "bench", "check", "run"]
