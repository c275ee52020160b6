"""Runs ruff, import-linter and mypy, or only those named: `python .ci/lint.py mypy`.

The last two read a module's name from its path. So they are given a copy of the source that is laid out as the wheel
is, where `plugins/x.py` is `zoo/plugins/x.py`.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = ROOT / "pyproject.toml"
COPY = ROOT / ".lint_cache"
CHECKS = [
    (ROOT, ["ruff", "check", "."]),
    (ROOT, ["ruff", "format", "--check", "."]),
    (COPY, ["lint-imports", "--no-logo", str(PROJECT)]),
    (COPY, ["mypy", "--config-file", str(PROJECT), "--cache-dir", str(ROOT / ".mypy_cache"), "-p", "zoo"]),
]


def copy_as_installed() -> None:
    wheel = tomllib.loads(PROJECT.read_text(encoding="utf-8"))["tool"]["hatch"]["build"]["targets"]["wheel"]
    shutil.rmtree(COPY, ignore_errors=True)
    for source, target in {"zoo": "zoo", **wheel["force-include"]}.items():
        if (ROOT / source).is_dir():
            shutil.copytree(ROOT / source, COPY / target, ignore=shutil.ignore_patterns("__pycache__"))


def main(names: list[str]) -> int:
    tools = {command[0] for _, command in CHECKS}
    if not tools.issuperset(names):
        sys.exit(f"the checks are {', '.join(sorted(tools))}")
    copy_as_installed()
    chosen = [(folder, command) for folder, command in CHECKS if command[0] in (names or tools)]
    return max(abs(subprocess.run(command, cwd=folder).returncode) for folder, command in chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
