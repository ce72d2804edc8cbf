"""Builds the search catalog. Its manifest lists every file that a query reads, so readers never mix generations."""

from vsfg_pipeline.lake.build_context import BuildContext
from vsfg_pipeline.models import registry
from vsfg_pipeline.stages.indexing.faiss_index import SHORTLIST_FACT, list_index_files
from vsfg_pipeline.stages.indexing.gallery import GALLERY_FILENAME
from vsfg_pipeline.stages.labels.assets import get_decisions_version
from vsfg_pipeline.utils.errors import VsfgError

DECISIONS_VERSION_COUNT = "decisions included"

# Search applies labels and duplicates as an id filter on this table, so neither makes the index stale.
_ENTRIES_SQL = """
WITH kept AS (
    SELECT *, row_number() OVER (ORDER BY crop_id) - 1 AS row FROM marked_crops WHERE status = 'kept'
)
SELECT c.crop_id, CASE WHEN c.searched THEN i.id END AS id, m.position, coalesce(d.row, c.row) AS cluster,
       coalesce(s.group_id, c.crop_id) AS group_id, c.held_out OR s.split IS NOT DISTINCT FROM 'query' AS held_out,
       c.path, c.picture_id, c.frame_ms, c.x, c.y, c.w, c.h, w.station, v.taken_at, v.visit_id,
       c.picture_id IN (SELECT picture_id FROM batch_ledger.frames WHERE has_person) AS has_person,
       l.taxon, l.species, l.subspecies, l.scientific_name, l.sex, l.age, l.season, l.individual, l.source,
       l.blank, l.parts
FROM kept c
LEFT JOIN (FROM faiss_index.ids WHERE live) i USING (crop_id)
LEFT JOIN species_gallery.members m USING (crop_id)
LEFT JOIN splits.crops s USING (crop_id)
LEFT JOIN labels.crops l USING (crop_id)
LEFT JOIN visits.files v USING (batch, file, picture_id)
LEFT JOIN visits.visits w USING (visit_id)
LEFT JOIN kept d ON d.crop_id = c.duplicate_of
"""
_SEARCHABLE_COUNT_SQL = "SELECT count(DISTINCT cluster) FROM entries WHERE id IS NOT NULL AND blank IS NOT TRUE"


def build_catalog(context: BuildContext) -> None:
    index, gallery = context.upstream.get_manifest("faiss_index"), context.upstream.get_manifest("species_gallery")
    if index.facts["model"] != gallery.facts["model"]:
        raise VsfgError(
            "faiss_index and species_gallery were built with different models. Use `vsfg run` to update both."
        )
    context.files = list_index_files(index)
    if GALLERY_FILENAME in gallery.files:
        context.files[GALLERY_FILENAME] = gallery.files[GALLERY_FILENAME]
    context.write_table("entries", entries := context.upstream.query(_ENTRIES_SQL))
    card = registry.get_card(context.lake, index.facts["model"])
    context.facts = {
        "model": card.id,
        "card": card.dump_for_loading(),
        "crops": context.settings.crops.model_dump(),
        "species": gallery.facts["species"],
        SHORTLIST_FACT: index.facts.get(SHORTLIST_FACT),
    }
    context.counts = {
        "searchable crops": context.upstream.query(_SEARCHABLE_COUNT_SQL, entries=entries)[0][0].as_py(),
        "model": card.id,
        # Not a fact: facts enter the version, and equal labels must give equal versions.
        DECISIONS_VERSION_COUNT: get_decisions_version(context.upstream.get_manifest("labels")),
    }
