import pytest

from stages.pretrain import Pretrain
from stages.training.options import TrainingStage


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        (1, [0.5, 1, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8]),
        (0.4, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
    ],
)
def test_the_schedule_rises_holds_and_falls(decay, expected):
    assert [TrainingStage(warmup=0.2, decay=decay).get_lr_multiplier(step, 10) for step in range(10)] == expected


def test_two_budgets_are_refused():
    with pytest.raises(ValueError, match="give `tokens` or `minutes`, not both"):
        Pretrain(shards="masks", tokens=1, minutes=1)
