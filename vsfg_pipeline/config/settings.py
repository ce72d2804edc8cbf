"""The root settings model, with one field for each section of pipeline.yaml."""

from vsfg_pipeline.config.curation import DuplicateSettings, LabelSettings, SplitSettings, StaticSettings, VisitSettings
from vsfg_pipeline.config.ingest import CropSettings, FolderSettings, LimitSettings, VideoSettings
from vsfg_pipeline.config.models import (
    ClusterSettings,
    DetectorSettings,
    EncoderSettings,
    RuntimeSettings,
    SubjectSettings,
)
from vsfg_pipeline.config.operations import RetentionSettings, ScheduleSettings
from vsfg_pipeline.config.search import IndexSettings, SearchSettings
from vsfg_pipeline.config.section import SettingsSection
from vsfg_pipeline.config.service import ExportSettings, ReviewSettings, ServiceSettings
from vsfg_pipeline.config.training import PromotionSettings, TrainingSettings
from vsfg_pipeline.config.words import WordSettings


class Settings(SettingsSection):
    folders: FolderSettings = FolderSettings()
    detector: DetectorSettings = DetectorSettings()
    subjects: SubjectSettings = SubjectSettings()
    crops: CropSettings = CropSettings()
    video: VideoSettings = VideoSettings()
    limits: LimitSettings = LimitSettings()
    visits: VisitSettings = VisitSettings()
    duplicates: DuplicateSettings = DuplicateSettings()
    static: StaticSettings = StaticSettings()
    labels: LabelSettings = LabelSettings()
    splits: SplitSettings = SplitSettings()
    encoder: EncoderSettings = EncoderSettings()
    training: TrainingSettings = TrainingSettings()
    promotion: PromotionSettings = PromotionSettings()
    index: IndexSettings = IndexSettings()
    search: SearchSettings = SearchSettings()
    export: ExportSettings = ExportSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    cluster: ClusterSettings = ClusterSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    keeping: RetentionSettings = RetentionSettings()
    review: ReviewSettings = ReviewSettings()
    service: ServiceSettings = ServiceSettings()
    words: WordSettings = WordSettings()
