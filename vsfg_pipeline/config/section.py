"""The base class of all settings sections."""

from pydantic import BaseModel, ConfigDict


class SettingsSection(BaseModel):
    """Rejects unknown keys. Each field's docstring becomes its comment in the workspace's pipeline.yaml."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
