"""Runs pytest for gpu_tests.py, and tells it of each test as it starts and ends.

Its arguments are a file with its orders, and then pytest's. Each event is a line of JSON after
PREFIX, so that it can be told from whatever the tests, the driver or a sanitizer print.
"""

import faulthandler
import json
import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

PREFIX = "@gpu_worker "


def main() -> None:
    import pytest

    orders = json.loads(Path(sys.argv[1]).read_text())
    # pytest will redirect the usual streams.
    output = os.fdopen(os.dup(1), "w")

    def tell(event: str, test: str, text: str = "", lacks: str = "") -> None:
        print(f"\n{PREFIX}{json.dumps([event, test, text, lacks])}", file=output, flush=True)

    def lacking_package(error: BaseException | None) -> str:
        """Names the absent or outdated package that an import failed for, if that is the error."""
        while error is not None:
            if isinstance(error, ImportError):
                package = (error.name or "").partition(".")[0]
                if isinstance(error, ModuleNotFoundError) and package not in ("", "torchq"):
                    return package
                for outdated in orders["outdated"]:
                    if outdated in str(error):
                        return outdated
            error = error.__cause__
        return ""

    class Reporter:
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            if orders["tests"] is not None:
                wanted = set(orders["tests"])
                items[:] = [item for item in items if item.nodeid in wanted]

        def pytest_collection_finish(self, session: pytest.Session) -> None:
            for item in session.items if orders["tests"] is None else ():
                tell("found", item.nodeid)

        def pytest_exception_interact(self, call: Any, report: Any) -> None:
            lacks = lacking_package(call.excinfo.value)
            tell("failed", report.nodeid, report.longreprtext, lacks)
            # After an illegal access, every later call in this process would fail too.
            if "CUDA error" in str(call.excinfo.value):
                os._exit(1)

        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
            tell("started", item.nodeid)
            faulthandler.dump_traceback_later(orders["seconds"], exit=True, file=output)
            yield
            faulthandler.cancel_dump_traceback_later()
            tell("ended", item.nodeid)

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.skipped:
                tell("skipped", report.nodeid, report.longreprtext.rpartition("Skipped: ")[2][:-2])

    sys.path[0] = os.getcwd()
    sys.exit(pytest.main(sys.argv[2:], plugins=[Reporter()]))


if __name__ == "__main__":
    main()
