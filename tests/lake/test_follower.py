"""An open workspace reloads its settings file."""

from types import SimpleNamespace

from testkit.workspace import create_test_lake
from vsfg_pipeline import api
from vsfg_pipeline.lake.workspace import open_workspace


def test_open_workspace_reloads_valid_settings_and_ignores_invalid_ones(tmp_path, monkeypatch, caplog):
    def create_searcher(lake):
        loaded_days.append(lake.settings.keeping.days)
        return SimpleNamespace(is_superseded=lambda: False, search=lambda queries: [])

    loaded_days = []
    monkeypatch.setattr(api, "Searcher", create_searcher)
    lake = create_test_lake(tmp_path, "keeping.days=5")
    workspace = api.Workspace(tmp_path)
    workspace.search_many([])
    workspace.search_many([])
    open_workspace(tmp_path, ["keeping.days=7"])
    workspace.search_many([])
    lake.layout.config.write_text("keeping: [")
    workspace.search_many([])
    assert loaded_days == [5, 7]
    assert "pipeline.yaml" in caplog.text
