"""Install vsfg into .venv beside this file, and run it. Needs only Python 3.11 to 3.14.

python3 start.py DIR [OPTIONS]      vsfg run DIR [OPTIONS], with this checkout as the workspace
python3 start.py                    vsfg demo
python3 start.py --test [OPTIONS]   pytest [OPTIONS]: the quick tests, or every test with --all
python3 start.py --install          install only, with the development tools
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN_DIRECTORY = VENV / ("Scripts" if os.name == "nt" else "bin")
CONSTRAINTS = ROOT / "constraints.txt"
MIN_PYTHON, MAX_PYTHON = (3, 11), (3, 14)
XDIST_OPTIONS = ["--numprocesses=3", "--dist=loadgroup", "--no-loadscope-reorder"]


def check_python_version() -> None:
    if not MIN_PYTHON <= sys.version_info[:2] <= MAX_PYTHON:
        oldest, newest, current = (
            ".".join(map(str, version[:2])) for version in (MIN_PYTHON, MAX_PYTHON, sys.version_info)
        )
        sys.exit(
            f"vsfg needs Python {oldest} to {newest}, and this is Python {current}. "
            f"Install one of those and run it, as in: python{newest} start.py"
        )


def install_dependencies(extras: str) -> None:
    """Install the tested versions, unless this pyproject.toml and constraints.txt are already installed."""
    requirements = (ROOT / "pyproject.toml").read_bytes() + CONSTRAINTS.read_bytes()
    marker_file = VENV / f"installed{extras}"
    if marker_file.exists() and marker_file.read_bytes() == requirements:
        return
    print(f"Installing into {VENV}. The first time, this takes a few minutes.", file=sys.stderr, flush=True)
    if not (VENV / "pyvenv.cfg").exists():
        venv.create(VENV, with_pip=True)
    command = [
        str(BIN_DIRECTORY / "python"),
        "-m",
        "pip",
        "install",
        "--quiet",
        "--constraint",
        CONSTRAINTS.name,
        "--editable",
        f".{extras}",
    ]
    if subprocess.call(command, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip's message is above. Run this command again to retry.")
    marker_file.write_bytes(requirements)


def main(arguments: "list[str]") -> int:  # Quoted so that Python 3.8 and older reach the version check.
    check_python_version()
    mode = arguments[0] if arguments else None
    if mode in ("-h", "--help"):
        print(__doc__)
        return 0
    install_dependencies("[dev]" if mode in ("--test", "--install") else "")
    if mode == "--install":
        return 0
    if mode == "--test":
        return subprocess.call(
            [str(BIN_DIRECTORY / "python"), "-m", "pytest", *XDIST_OPTIONS, *arguments[1:]], cwd=ROOT
        )
    command = ["-w", str(ROOT), "run", *arguments] if arguments else ["demo"]
    exit_code = subprocess.call([str(BIN_DIRECTORY / "vsfg"), *command])
    if exit_code == 0:
        activate = BIN_DIRECTORY / "activate" if os.name == "nt" else f'source "{BIN_DIRECTORY / "activate"}"'
        print(f"\nTo use the vsfg command in this terminal: {activate}", file=sys.stderr)
        if arguments:
            print(f"Then, in {ROOT}: `vsfg serve`, `vsfg search PHOTO` or `vsfg ui`.", file=sys.stderr)
    return exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
