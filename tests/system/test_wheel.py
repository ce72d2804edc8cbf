"""The wheel, built from the source distribution as an installer would, and used away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def list_package_files(root):
    files = (path for path in (root / "vsfg_pipeline").rglob("*") if path.is_file())
    return {path.relative_to(root) for path in files if path.suffix != ".pyc" and not path.name.startswith(".")}


def test_wheel_contains_every_package_file_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "vsfg_pipeline", source / "vsfg_pipeline")  # A stale egg-info would hide a missing file.
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    (wheel,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert list_package_files(site) == list_package_files(source)

    def run_wheel_cli(*arguments):
        program = """
import sys
from importlib.metadata import Distribution
from pathlib import Path
(command,) = Distribution.at(next(Path().glob("vsfg-*.dist-info"))).entry_points
main = command.load()
assert Path(sys.modules[main.__module__].__file__).is_relative_to(Path.cwd())
main()
"""
        return subprocess.check_output([sys.executable, "-c", program, *arguments], cwd=site, encoding="utf-8")

    run_wheel_cli("init", tmp_path / "workspace", "--profile", "birds-accurate", "--set", "detector.weights=none")
    assert "0" in run_wheel_cli("-w", tmp_path / "workspace", "sql", "SELECT count(*) FROM crops")
