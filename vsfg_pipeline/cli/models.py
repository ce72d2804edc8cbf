"""The `models` commands and `evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vsfg_pipeline.cli.context import JsonOption, open_lake, print_json, print_table

if TYPE_CHECKING:
    from vsfg_pipeline.config.words import WordSettings

models = typer.Typer(invoke_without_command=True, no_args_is_help=False)
_EMBED_HINT = "`vsfg run` embeds the lake with it; until then, search stays as it is."


@models.callback()
def show_models(context: typer.Context, as_json: JsonOption = False) -> None:
    """List, promote and roll back models.

    Example: vsfg models
    """
    if context.invoked_subcommand is None:
        list_models(as_json)


@models.command("list")
def list_models(as_json: JsonOption = False) -> None:
    """List every model with its validation scores. The JSON also has its settings, data version and licence.

    Example: vsfg models list --json
    """
    from vsfg_pipeline.models import int8_check, registry

    lake = open_lake()
    serving, cards = registry.get_serving_model(lake), registry.list_cards(lake)
    decisions = lake.store.get_records(registry.PROMOTION_DECISION_RECORD)
    reasons = {card.id: decisions.get(card.id, {}).get("reason") for card in cards}
    if as_json:
        extras = [{"serving": card.id == serving.id, "verdict": reasons[card.id]} for card in cards]
        print_json([card.model_dump(exclude={"curves"}) | extra for card, extra in zip(cards, extras, strict=True)])
        return
    print_table(
        [
            {
                "model": card.id,
                "state": "serving" if card.id == serving.id else "" if card.base == serving.base else "other encoder",
                "encoder": card.backbone.name,
                "trained (UTC)": (card.created or "")[:16].replace("T", " "),
                lake.settings.words.species_plural: len(card.species) or "",
                "first candidate": _format_percent(card.scores.get("first_candidate")),
                "MAP@R": _format_percent(card.scores.get("map_at_r")),
                **(
                    {"same item": _format_percent(card.scores.get("same_item"))}
                    if lake.settings.training.is_instance_retrieval
                    else {}
                ),
                "verdict": reasons[card.id],
            }
            for card in cards
        ]
    )
    if quantization_check := int8_check.load_quantization_check(lake, serving.backbone):
        print(quantization_check)


@models.command("promote")
def promote_model(model: Annotated[str, typer.Argument(help="An id from `vsfg models`.")]) -> None:
    """Make a model the serving model, regardless of its scores.

    Example: vsfg models promote student-3f9c01d2ab47
    """
    from vsfg_pipeline.models import registry

    lake = open_lake()
    registry.promote_model(lake, registry.get_card(lake, model))
    print(f"{model} is promoted. {_EMBED_HINT}")


@models.command("rollback")
def roll_back_model() -> None:
    """Undo the last promotion. The demoted model stays stored, and is not promoted automatically again.

    Example: vsfg models rollback
    """
    from vsfg_pipeline.models import registry

    print(f"Rolled back to {registry.roll_back_promotion(open_lake()).id}. {_EMBED_HINT}")


@models.command("assist")
def assist_training(machine: Annotated[int, typer.Argument(help="This machine's number, from 1.")]) -> None:
    """Add this machine's GPUs to another machine's training, until stopped. See training.machines.

    Example: vsfg -w /shared/station models assist 1
    """
    from vsfg_pipeline.lake.layout import WorkspaceLayout
    from vsfg_pipeline.lake.workspace import find_workspace_root
    from vsfg_pipeline.stages.training.torchrun import launcher

    launcher.run_assistant_node(WorkspaceLayout(find_workspace_root()), machine)


def run_evaluation(
    directory: Annotated[
        Path | None,
        typer.Argument(
            metavar="folder", help="Query photos in a directory per species. They are not added to the lake."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="An id from `vsfg models`, instead of the serving one.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Score a model on the validation split and any query batches, or on a directory, and write an HTML report.

    Example: vsfg evaluate ~/field-photos
    """
    from vsfg_pipeline.search.evaluation import evaluate_model

    lake = open_lake()
    evaluation, words = evaluate_model(lake, model, directory), lake.settings.words
    if as_json:
        print_json(evaluation)
        return
    print(f"Model {evaluation['model']}, in percent with 95% intervals.")
    for summary in (evaluation, evaluation.get("field", {})):
        if "strata" in summary:
            _print_summary(summary, words)
    if items := evaluation.get("items"):
        recalls = ", ".join(f"Recall@{k} {_format_estimate(estimate)}" for k, estimate in items["recall"].items())
        print(f"Same {words.individual}, {items['queries']:,} queries among {items['searched']:,} crops: {recalls}.")
        if items["absent"]:
            print(f"No searched crop has the {words.individual} of {items['absent']:,} of them, which count as misses.")
    if views := evaluation.get("views"):
        print(f"Same {words.subject}, {views['count']:,} augmented views of held-out crops: {_format_estimate(views)}.")
    for note in evaluation["notes"]:
        print(note)
    print(f"Report: {evaluation['report']}")


def _print_summary(summary: dict[str, Any], words: "WordSettings") -> None:
    from vsfg_pipeline.stages.training.metrics import METRIC_TITLES
    from vsfg_pipeline.stages.training.report import format_strata

    print(f"\n{summary['queries']:,} {summary['source']} queries, {summary['without_crop']:,} of them with no crop:")
    rows: dict[str, dict[str, object]] = {}
    for cell in format_strata(summary["strata"], words):
        row = rows.setdefault(cell["stratum"], {"": cell["stratum"], "queries": cell["count"]})
        row[METRIC_TITLES[cell["measure"]]] = _format_estimate(cell)
    print_table(list(rows.values()))
    if summary["accepted"]:
        print(f"Safe to accept: {summary['accepted']:.1%}, of which {summary['accepted_precision']:.1%} are right.")
    print()


def _format_estimate(cell: dict[str, float]) -> str:
    return f"{_format_percent(cell['value'])} ({100 * cell['low']:.0f}-{100 * cell['high']:.0f})"


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}"


def register_commands(app: typer.Typer) -> None:
    app.command("evaluate")(run_evaluation)
    app.add_typer(models, name="models")
