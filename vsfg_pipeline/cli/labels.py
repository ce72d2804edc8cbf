"""The `labels` commands, which import labels and record an observer's decisions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vsfg_pipeline.cli.context import (
    RUN_HINT,
    ColumnsOption,
    DateOrderOption,
    DryRunOption,
    EncodingOption,
    JsonOption,
    open_lake,
    print_json,
    print_table,
)
from vsfg_pipeline.utils.errors import VsfgError

if TYPE_CHECKING:
    from vsfg_pipeline.stages.labels.import_report import ImportReport

labels = typer.Typer(help="Import, correct and undo labels.", no_args_is_help=True)

BatchOption = Annotated[str | None, typer.Option("--batch", metavar="NAME", help="Look for files in this batch only.")]
AuthorOption = Annotated[
    str | None, typer.Option("--by", metavar="NAME", help="The observer. Default: the logged-in user.")
]
SubjectArgument = Annotated[str, typer.Argument(metavar="PATH|CROP_ID", help="A photo or clip, or one crop.")]
OverruleOption = Annotated[bool, typer.Option("--overrule", help="Resolve a conflict with other observers.")]
BoxOption = Annotated[str | None, typer.Option("--box", metavar="X,Y,W,H", help="A box, in 0..1 of the upright photo.")]


@labels.command("import")
def import_file(
    file: Annotated[Path, typer.Argument(help="A CSV or Excel table, or a supported format's file or directory.")],
    dry_run: DryRunOption = False,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    date_order: DateOrderOption = None,
    batch: BatchOption = None,
    current_files: Annotated[
        bool, typer.Option("--current-files", help="On a reused card, a path means the picture that is there now.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Import a table with path and species, or Timelapse, MegaDetector, COCO Camera Traps, Camtrap DP or CUB files.

    Example: vsfg labels import may.xlsx --column species=Art --dry-run
    """
    from vsfg_pipeline.formats.importer import import_labels
    from vsfg_pipeline.stages.labels.import_report import ImportOptions

    options = ImportOptions(dry_run, batch, encoding, tuple(columns or ()), date_order, current_files)
    _print_report(import_labels(open_lake(), file, options), as_json)


@labels.command("checklist")
def set_checklist(
    file: Annotated[Path, typer.Argument(help="A CSV or Excel table with a row for each taxon.")],
    dry_run: DryRunOption = False,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Use a checklist: species, and any of scientific_name, subspecies, genus, family, synonyms and code.

    Example: vsfg labels checklist birds-of-the-marsh.csv
    """
    from vsfg_pipeline.formats.checklist import import_checklist
    from vsfg_pipeline.stages.labels.import_report import ImportOptions

    options = ImportOptions(dry_run, encoding=encoding, columns=tuple(columns or ()))
    _print_report(import_checklist(open_lake(), file, options), as_json)


@labels.command("name")
def define_name(
    name: Annotated[str, typer.Argument(help="The name as it is written in directories, sheets or keywords.")],
    means: Annotated[
        str | None, typer.Option("--means", metavar="NAME", help="The taxon that the name denotes.")
    ] = None,
    author: AuthorOption = None,
) -> None:
    """Declare a name to be a separate species with this exact spelling, or map it to another name.

    Example: vsfg labels name "Fish Crw" --means "Fish Crow"
    """
    from vsfg_pipeline.stages.labels.annotations import set_name_rule

    lake = open_lake()
    if not set_name_rule(lake, name, means, author):
        print(f"'{name}' already has this rule. Nothing changed.")
        return
    species_message = f"'{name}' is now a {lake.settings.words.species} of its own."
    print(f"'{name}' now means '{means}'." if means else species_message, RUN_HINT)
    print("If an import skipped rows with this name, import that file again.")


@labels.command("set")
def set_label(
    subject: SubjectArgument,
    species: Annotated[str | None, typer.Argument(help="Any taxon, `unknown` or `blank`.")] = None,
    subspecies: Annotated[str, typer.Option(help="Within the species.")] = "",
    sex: Annotated[str, typer.Option(help="female or male.")] = "",
    age: Annotated[str, typer.Option(help="adult, subadult, juvenile or your own word.")] = "",
    season: Annotated[str, typer.Option(help="Overrides the season inferred from the date.")] = "",
    pose: Annotated[str, typer.Option(help="Your own word, such as perched.")] = "",
    occlusion: Annotated[str, typer.Option(help="none, partial or heavy.")] = "",
    individual: Annotated[str, typer.Option(help="A ring number or name.")] = "",
    count: Annotated[str, typer.Option(metavar="N", help="The number of individuals in the frame.")] = "",
    box: BoxOption = None,
    overrule: OverruleOption = False,
    batch: BatchOption = None,
    author: AuthorOption = None,
) -> None:
    """Label a photo, clip or crop. This outranks every import. A crop id or --box also overrules the detector.

    Example: vsfg labels set cards/north/IMG_0042.JPG "Fish Crow" --sex F
    """
    from vsfg_pipeline.review.targets import resolve_target
    from vsfg_pipeline.stages.labels import annotations
    from vsfg_pipeline.stages.labels.privacy import read_privacy
    from vsfg_pipeline.stages.labels.values import parse_box, parse_label_value

    fields = {
        "species": species or "",
        "subspecies": subspecies,
        "sex": sex,
        "age": age,
        "season": season,
        "pose": pose,
    }
    value = parse_label_value(fields | {"occlusion": occlusion, "individual": individual, "count": count})
    lake = open_lake()
    if not value:
        raise VsfgError(f"Give a {lake.settings.words.species}, or an option such as --individual.")
    resolved = resolve_target(lake, subject, parse_box(box.split(",")) if box else None, batch)
    taxon = annotations.label_targets(
        lake, [resolved.target], value, author, missed=[resolved.missed] if resolved.missed else [], overrule=overrule
    )
    if taxon and (observers := annotations.list_dissenting_observers(lake, resolved.target, taxon)):
        print(
            f"Recorded {taxon.taxon or taxon.kind} for {subject}, but it is not the label: {', '.join(observers)} "
            "named it differently. Resolve the conflict with --overrule."
        )
    else:
        print(f"Labelled {subject}{f' as {taxon.taxon or taxon.kind}' if taxon else ''}. {RUN_HINT}")
    if resolved.target.picture_id in (privacy := read_privacy(lake)).withheld:
        print(f"The picture is withheld. {privacy.describe(resolved.target.picture_id)}. See `vsfg labels no-person`.")
    if len(resolved.kept) > 1:
        print(f"{subject} has {len(resolved.kept)} crops. To label one of them, give its id or a --box.")
    elif taxon and taxon.species and not resolved.kept and not resolved.target.box:
        print(f"{subject} has no crop. Unless a run detects one, the label is only an observation. --box creates one.")


@labels.command("reject")
def reject_crops(
    subject: SubjectArgument,
    box: BoxOption = None,
    overrule: OverruleOption = False,
    batch: BatchOption = None,
    author: AuthorOption = None,
) -> None:
    """Reject a crop, or every crop of a photo or clip, as having no subject. Search and training exclude it.

    Example: vsfg labels reject 3f9c2a71d04be5566c10
    """
    from vsfg_pipeline.review.targets import resolve_target
    from vsfg_pipeline.stages.labels import annotations
    from vsfg_pipeline.stages.labels.values import parse_box

    lake = open_lake()
    resolved = resolve_target(lake, subject, parse_box(box.split(",")) if box else None, batch)
    if not (targets := [resolved.target] if resolved.target.box else resolved.kept):
        raise VsfgError(f"{subject} has no kept crop. To mark it as empty, label it `blank` with `vsfg labels set`.")
    unrejected = [target for target in targets if not annotations.is_rejected(lake, target)]
    rejected_count = annotations.reject_targets(lake, targets, author, overrule)
    if not unrejected:
        print(f"{subject} was already rejected.")
    elif box and rejected_count:
        print(f"Recorded the rejection of {box}. It removes a crop only if one has that box. {RUN_HINT}")
    else:
        print(f"Rejected {sum(annotations.is_rejected(lake, target) for target in unrejected)} box(es). {RUN_HINT}")
    if conflict_count := len(targets) - rejected_count:
        print(f"{conflict_count} box(es) conflict with another observer's label. Resolve them with --overrule.")


@labels.command("withheld")
def list_withheld(as_json: JsonOption = False) -> None:
    """List the pictures that are withheld because a person may be in them, with the reasons."""
    from vsfg_pipeline.review import people
    from vsfg_pipeline.review.session import ReviewSession

    rows = people.list_withheld(ReviewSession(open_lake()))
    if as_json:
        print_json(rows)
    elif rows:
        print_table([{name: row[name] for name in ("path", "confirmed", "reason")} for row in rows])
        print("Look at a picture, then use `vsfg labels no-person PATH` or `vsfg labels confirm-person PATH`.")
    else:
        print("No picture is withheld.")


@labels.command("no-person")
def clear_picture(subject: SubjectArgument, batch: BatchOption = None, author: AuthorOption = None) -> None:
    """Record that a withheld photo or clip shows no person. It is served and exported immediately.

    Example: vsfg labels no-person cards/north/IMG_0042.JPG
    """
    from vsfg_pipeline.review import people
    from vsfg_pipeline.review.session import ReviewSession
    from vsfg_pipeline.review.targets import resolve_target

    lake = open_lake()
    people.clear_picture(ReviewSession(lake), resolve_target(lake, subject, None, batch).target.picture_id, author)
    print(f"{subject} is no longer withheld. `vsfg labels undo` withholds it again.")


@labels.command("confirm-person")
def confirm_person(subject: SubjectArgument, batch: BatchOption = None, author: AuthorOption = None) -> None:
    """Record that a photo or clip shows a person. It is withheld immediately, and leaves the review queue.

    Example: vsfg labels confirm-person cards/north/IMG_0043.JPG
    """
    from vsfg_pipeline.review import people
    from vsfg_pipeline.review.session import ReviewSession
    from vsfg_pipeline.review.targets import resolve_target

    lake = open_lake()
    people.confirm_person(ReviewSession(lake), resolve_target(lake, subject, None, batch).target.picture_id, author)
    print(f"{subject} is withheld.")


@labels.command("undo")
def undo_labels(
    file: Annotated[Path | None, typer.Argument(help="An imported file, to retract everything that it stored.")] = None,
    author: AuthorOption = None,
) -> None:
    """Undo your last `set` or `reject`, or an import. Repeat it to go further back.

    Example: vsfg labels undo --by observer-2
    """
    from vsfg_pipeline.formats.importer import retract_import
    from vsfg_pipeline.stages.labels import annotations

    counts = (
        retract_import(open_lake(), file, author)
        if file
        else {"decision(s)": annotations.undo_action(open_lake(), author)}
    )
    summary = ", ".join(f"{count} {name}" for name, count in counts.items())
    unchanged_message = f"Nothing changed. What {file} stored has been replaced, or another file states it too."
    print(f"Retracted {summary}. {RUN_HINT}" if counts else unchanged_message)


def _print_report(report: "ImportReport", as_json: bool) -> None:
    if as_json:
        print_json(report.to_json())
    else:
        print(report)
    if report.has_failed:
        raise VsfgError(f"No row of {report.file} could be imported. {report.problems[0].detail}")


def register_commands(app: typer.Typer) -> None:
    app.add_typer(labels, name="labels")
