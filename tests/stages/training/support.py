from testkit.cub import override_settings
from vsfg_pipeline.models import registry
from vsfg_pipeline.stages.training.trainer import Trainer


def create_trainer(lake, examples, changes):
    return Trainer(
        lake, examples, "test", override_settings(lake.settings.training, changes), registry.get_pretrained_card(lake)
    )
