"""Rows as pytest files, and targets as their tests."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from parity.cli.report.runs import result_lines
from parity.errors import CANNOT_RUN, ParityError
from parity.run.executors.local import LocalExecutor
from parity.run.pipeline import run_jobs
from parity.run.plan import Selection, plan
from parity.run.record import RunPolicy
from parity.run.status.overview import overview
from parity.store.host.console import printable
from parity.store.records.job import RunOptions
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import row_path

_VERDICT = "parity_verdict"


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._verdicts: list[object] = []
        folder, backend, target = (config.getoption(f"parity_{name}") for name in ("dir", "backend", "target"))
        try:
            self._workspace = Workspace.find(config.invocation_params.dir / (folder or ""))
            self._plan = plan(self._workspace, Selection([], True, backend, target), RunOptions(["pytest", "--parity"]))
        except ParityError as error:
            raise pytest.UsageError(f"parity: {error}") from None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            errors = {result.row: result.reason for result in self._plan.unreadable}
            for name in sorted({*(job.row_name for job in self._plan.jobs), *errors}):
                file = RowFile.from_parent(collector, path=self._workspace.root / row_path(name), nodeid=row_path(name))
                file.jobs = [job for job in self._plan.jobs if job.row_name == name]
                file.workspace, file.error = self._workspace, errors.get(name)
                report.result.append(file)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Collect each verdict from its test's report, since reports also arrive from xdist's workers."""
        self._verdicts += [value for name, value in report.user_properties if name == _VERDICT]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Exit with 3 where every target was skipped, which pytest alone would call a success."""
        config = session.config
        if (
            self._nothing_ran
            and not session.exitstatus
            and not config.option.collectonly
            and not hasattr(config, "workerinput")
        ):
            session.exitstatus = CANNOT_RUN

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
        if self._nothing_ran and not config.option.collectonly:
            terminalreporter.line("parity: no target could run, which is not a pass", red=True)

    @property
    def _nothing_ran(self) -> bool:
        return not {"pass", "fail"} & set(self._verdicts)


class RowFile(pytest.File):
    workspace: Workspace
    jobs: list[JobSpec]
    error: str | None

    def collect(self) -> Iterator["TargetItem"]:
        if self.error:
            raise self.CollectError(printable(self.error))
        for job in self.jobs:
            yield TargetItem.from_parent(self, name=job.target_name, workspace=self.workspace, job=job)


class TargetItem(pytest.Item):
    def __init__(self, *, workspace: Workspace, job: JobSpec, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._workspace, self._job = workspace, job
        self.add_marker("parity")

    def runtest(self) -> None:
        job, option = self._job, self.config.option
        [result] = run_jobs(self._workspace, [job], LocalExecutor(), RunPolicy(findings=not option.parity_no_record))
        self.user_properties.append((_VERDICT, result.verdict))
        [row] = overview(self._workspace, [job.row_name]).rows
        findings = [each for each in row.findings if each.state.finding.target == job.target_name]
        steps = [f"finding {each.id} is open. Next: {each.step.command}" for each in findings]
        if option.parity_allow_known:
            steps += [f"finding {name} seems fixed. Commit findings/{name}/." for name in result.outcome.mended]
        told = printable("\n".join([*result_lines(result, verbose=option.verbose > 0), *steps]))

        status = result.exit_status(allow_known=option.parity_allow_known)
        if status or (result.verdict == "not-run" and option.parity_target):
            pytest.fail(told, pytrace=False)
        if findings and option.parity_allow_known:
            pytest.xfail(steps[0])
        if findings:
            pytest.fail(told, pytrace=False)
        if result.verdict == "not-run":
            pytest.skip(printable(f"could not run: {result.reason}"))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, str(self._job)
