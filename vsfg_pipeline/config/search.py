"""Settings for the index and for queries."""

from typing import Literal

from pydantic import Field

from vsfg_pipeline.config.section import SettingsSection


class IndexSettings(SettingsSection):
    """The Faiss index. New vectors are appended, and it is rebuilt weekly, or sooner if its recall drifts."""

    kind: Literal["auto", "flat", "ivf", "ivfpq"] = "auto"
    """flat is exact, ivf is faster, ivfpq is smallest. auto uses flat up to exact_up_to vectors, then the fastest."""
    exact_up_to: int = Field(default=20_000, ge=0)
    """Maximum number of vectors that auto searches exactly, or that are appended to an IVF index before a rebuild."""
    lists: int = Field(default=1000, ge=1)
    """Number of inverted lists in an IVF index. It is reduced if there are too few vectors; auto uses at most 512."""
    probes: int | None = Field(default=None, ge=1)
    """Lists searched for each query. With null, each rebuild measures the number needed to reach `recall`."""
    recall: float = Field(default=0.99, gt=0, le=1)
    """Target fraction of the ten nearest vectors that a search returns."""
    code_bytes: int = Field(default=32, ge=1)
    """Bytes that ivfpq stores for each vector."""


class ContextSettings(SettingsSection):
    """How a visit's other frames and a station's history adjust the candidates."""

    visit_weight: float = Field(default=4, ge=0, le=100)
    """Total weight of the visit's other frames, relative to 1 for the photo itself. 0 disables it."""
    history_limit: float = Field(default=4, ge=1, le=10)
    """Maximum factor by which the station's history multiplies a species' odds. 1 disables it."""
    history_days: int = Field(default=21, ge=1, le=183)
    """The history consists of confirmed visits within this many days of the photo's date, in any year."""


class DescriptionSettings(SettingsSection):
    """Search by description, with SigLIP. It needs the optional extra `text`."""

    enabled: bool = False
    """Encode every crop for `vsfg search --text`. The model is an 800 MB download."""
    template: str = Field(default="a photo of a {}.", pattern=r"\{\}")
    """The text prompt, in which {} is replaced by the description."""


class SearchSettings(SettingsSection):
    """What a query returns."""

    candidates: int = Field(default=5, ge=1, le=50)
    """Number of candidate species for each crop and query."""
    examples: int = Field(default=3, ge=0, le=20)
    """Number of labelled crops shown in support of each candidate."""
    per_visit: int = Field(default=2, ge=1)
    """Maximum number of results from one visit, unless the other visits have no more results."""
    min_similarity: float | None = Field(default=None, ge=-1, le=1)
    """Minimum similarity of a result to the query, even if fewer than k results remain; null sets no minimum."""
    known_margin: float = Field(default=0.04, ge=0, le=1)
    """Similarity penalty for each of sex, age and season in which a crop's label contradicts the query's."""
    rerank_margin: float = Field(default=0, ge=0, le=1)
    """Similarity bonus, used for ranking only, for results of the query's predicted or given species."""
    rerank_depth: int = Field(default=20, ge=1, le=1000)
    """Number of nearest crops that known_margin and rerank_margin may reorder."""
    context: ContextSettings = ContextSettings()
    description: DescriptionSettings = DescriptionSettings()
