from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.search.queries import Query
from vsfg_pipeline.stages.labels.annotations import AnnotationTarget

FIRST, _, SECOND, _, THIRD, _ = SPECIES


def run_query(searcher, photo=None, **options):
    (answer,) = searcher.search([Query(photo=photo, **options)])
    return answer


def find_crop(searcher, photo):
    """Return the search result for `photo`, which is in the lake."""
    return next(result for result in run_query(searcher, photo, k=100).results if result.path == str(photo))


def to_target(crop):
    return AnnotationTarget(crop.picture_id, crop.box, crop.frame_ms)


def list_paths(answer):
    return [result.path for result in answer.results]


def list_species(answer):
    return [candidate.species for candidate in answer.candidates]
