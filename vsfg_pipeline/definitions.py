"""The code location that workspace.yaml names."""

import dagster as dg

from vsfg_pipeline.defs.location import build_definitions
from vsfg_pipeline.lake.workspace import find_workspace_root, open_workspace


@dg.definitions
def defs() -> dg.Definitions:
    return build_definitions(open_workspace(find_workspace_root()))
