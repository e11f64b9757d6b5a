"""A pytest plugin that records each outcome as it comes, since pytest's own reports are written only at the end."""

import os
from typing import Final

import pytest
from gpu_stages import record

_IS_WORKER: Final = "PYTEST_XDIST_WORKER" in os.environ  # Its reports also reach the main process.


def pytest_runtest_logstart(nodeid: str) -> None:
    if not _IS_WORKER:
        record(test=nodeid, outcome="unfinished")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _record(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _record(report)


def _record(report: pytest.TestReport | pytest.CollectReport) -> None:
    if not _IS_WORKER:
        record(test=report.nodeid, outcome=report.outcome, detail=report.longreprtext[-1000:])
