"""Dagster's storage in a real PostgreSQL server, which the test starts on loopback."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg2
import pytest
from ruamel.yaml import YAML

from testkit.workspace import create_test_lake, find_free_port, run_cli
from vsfg_pipeline.defs.in_process import open_instance
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.utils.errors import VsfgError

PASSWORD = "p@ss: wörd/1"


def find_postgres_bin_directory():
    """Debian keeps the server's programs off PATH."""
    if not (initdb := shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    return Path(initdb).parent


@pytest.fixture
def port():
    bin_directory, port = find_postgres_bin_directory(), find_free_port()
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None  # PostgreSQL refuses root.
    with tempfile.TemporaryDirectory() as home:  # `user` cannot access pytest's temporary directories.

        def run_program(program, *arguments):
            subprocess.run([bin_directory / program, "-D", "data", *arguments], cwd=home, user=user, check=True)

        if user:
            shutil.chown(home, user)
        Path(home, "password").write_text(PASSWORD, encoding="utf-8")
        run_program("initdb", "-U", "vsfg", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync")
        options = f"-p {port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        run_program("pg_ctl", "start", "--wait", "--log=log", "-o", options)
        yield port
        run_program("pg_ctl", "stop", "--mode=immediate")


def configure_postgres(lake, port):
    """Write the storage block that the manual documents."""
    path, yaml = lake.layout.root / "dagster.yaml", YAML()
    settings = yaml.load(path)
    database = {"hostname": "127.0.0.1", "port": port, "db_name": "postgres", "username": "vsfg"}
    database |= {"scheme": "postgresql+psycopg2", "password": {"env": "DAGSTER_PG_PASSWORD"}}
    settings["storage"] = {"postgres": {"postgres_db": database}}
    yaml.dump(settings, path)


@pytest.mark.slow
def test_run_is_recorded_only_in_postgres(port, tmp_path, monkeypatch):
    lake = create_test_lake(tmp_path / "workspace")
    configure_postgres(lake, port)
    monkeypatch.setenv("DAGSTER_PG_PASSWORD", PASSWORD)
    for name, species in zip(("north", "it's süd"), SPECIES, strict=False):
        draw_photo(tmp_path / name / "1.jpg", species, name)
        lake.batches.add(tmp_path / name)

    computed = json.loads(run_cli("-w", lake.layout.root, "run", "--json").stdout)["computed"]

    assert {"asset": "embeddings", "partition": "it's süd"} in computed
    login = {"host": "127.0.0.1", "port": port, "dbname": "postgres", "user": "vsfg", "password": PASSWORD}
    with closing(psycopg2.connect(**login)) as database, database.cursor() as cursor:
        cursor.execute("SELECT DISTINCT status FROM runs")
        assert cursor.fetchall() == [("SUCCESS",)]
        cursor.execute("SELECT asset_key, partition FROM event_logs WHERE dagster_event_type = 'ASSET_MATERIALIZATION'")
        assert {(json.dumps([output["asset"]]), output["partition"]) for output in computed} <= set(cursor.fetchall())
    assert not list(lake.layout.dagster.rglob("*.db"))


def test_missing_password_variable_raises_named_error(tmp_path, monkeypatch):
    lake = create_test_lake(tmp_path)
    configure_postgres(lake, find_free_port())
    monkeypatch.delenv("DAGSTER_PG_PASSWORD", raising=False)
    with pytest.raises(VsfgError, match=r"dagster\.yaml: .*DAGSTER_PG_PASSWORD"):
        open_instance(lake.layout.root)
