"""Labels and walks together: an epoch, validation and evaluation are those of the labels."""

from shardsage.nn.card import ModelConfig
from shardsage.tasks.examples import Term
from shardsage.tasks.labels import LabelTask
from shardsage.tasks.walks import WalkTerm, walk_starts


class Objective(LabelTask):
    def terms(self, config: ModelConfig) -> list[Term]:
        walks = WalkTerm(config.train, self.edges, walk_starts(self), config.train.walk_weight)
        return [*super().terms(config), walks]
