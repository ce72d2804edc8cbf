"""The names that users' programs depend on, listed for one workspace."""

import inspect

import typer.main

from vsfg_pipeline import api
from vsfg_pipeline.cli.app import app
from vsfg_pipeline.definitions import defs
from vsfg_pipeline.web.app import create_app


def list_public_names(lake):
    """The workspace of `lake` must be the current one, as it is for `dagster dev`."""
    groups = {
        "command": iter_command_names(typer.main.get_command(app), "vsfg"),
        "setting": iter_setting_keys(lake.settings.model_dump()),
        "dagster": iter_dagster_names(defs()),
        "sql": iter_sql_columns(api.Workspace(lake.layout.root)),
        "http": iter_http_names(create_app(lake).openapi()),
        "api": iter_api_names(),
    }
    return sorted({f"{group}: {name}" for group, names in groups.items() for name in names})


def iter_command_names(command, path):
    yield path
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"{path} {option}" for option in (*parameter.opts, *parameter.secondary_opts))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_command_names(subcommand, f"{path} {name}")


def iter_setting_keys(section, prefix=""):
    for key, value in section.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from iter_setting_keys(value, f"{prefix}{key}.")


def iter_dagster_names(definitions):
    graph = definitions.resolve_asset_graph()
    yield from (f"asset {key.to_user_string()} in {graph.get(key).group_name}" for key in graph.get_all_asset_keys())
    yield from (f"check {key.to_user_string()}" for key in graph.asset_check_keys)
    yield from (item.name for item in (*definitions.jobs, *definitions.schedules, *definitions.sensors))


def iter_sql_columns(workspace):
    query = "SELECT table_schema || '.' || table_name || '.' || column_name FROM information_schema.columns"
    return workspace.sql(query)[0].to_pylist()


def iter_http_names(openapi):
    def iter_fields(schema, path, ancestors=()):
        if (reference := schema.get("$ref")) and reference not in ancestors:
            yield from iter_fields(
                openapi["components"]["schemas"][reference.split("/")[-1]], path, (*ancestors, reference)
            )
        yield from (f"{path}={value}" for value in schema.get("enum", ()))
        for child in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
            if isinstance(child, dict):
                yield from iter_fields(child, path, ancestors)
        for name, child in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from iter_fields(child, f"{path}.{name}", ancestors)

    for route, operations in openapi["paths"].items():
        for method, operation in operations.items():
            path = f"{method.upper()} {route}"
            yield path
            yield from (f"{path} ?{parameter['name']}" for parameter in operation.get("parameters", ()))
            for part, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
                for content in body.get("content", {}).values() if part != "422" else ():
                    yield from iter_fields(content.get("schema", {}), f"{path} {part}")


def iter_api_names():
    for name in api.__all__:
        yield name
        yield from (f"{name}.{field}" for field in getattr(getattr(api, name), "model_fields", ()))
    for name, method in inspect.getmembers(api.Workspace, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            yield from (f"Workspace.{name}({parameter})" for parameter in inspect.signature(method).parameters)
