"""A recipe gives the defaults of some settings, and a run keeps those that it began with."""

import pytest

from draftpod.model.chat import Sampling
from draftpod.run.record import Run
from draftpod.settings import Settings
from draftpod.settings.recipes import RECIPE_DEFAULTS
from tests.support.training import make_job, row


def defaults(settings):
    return [getattr(settings, name) for name in RECIPE_DEFAULTS]


@pytest.mark.parametrize("recipe", ["paper", "draftpod"])
def test_the_first_releases_recipes_keep_its_defaults(recipe):
    assert defaults(Settings(recipe=recipe)) == [6, 16, 32, 512]
    assert defaults(Settings().replace(recipe=recipe, epochs=3)) == [3, 16, 32, 512]


def test_batch_size_and_anchors_follow_the_data_unless_they_are_set():
    assert [Settings().rows_per_step(rows) for rows in (1, 32_767, 32_768, 200_000, 10**7)] == [4, 4, 8, 16, 32]
    assert [Settings().anchors_among(places) for places in (1, 10, 1000)] == [1, 4, 375]
    given = Settings(batch_size=5, anchors=20)
    assert given.rows_per_step(10**7) == 5
    assert [given.anchors_among(places) for places in (10, 1000)] == [10, 20]


def test_another_recipe_brings_its_defaults_to_a_run_that_has_not_begun_training(tmp_path):
    run = Run(str(tmp_path))
    run.remember("train", Settings(batch_size=5))
    assert defaults(run.with_saved_settings("train", Settings())) == [2, 8, 5, None]
    assert defaults(run.with_saved_settings("train", Settings(recipe="paper"))) == [6, 16, 5, 512]


@pytest.mark.parametrize(
    ("sampling", "temperature"),
    [({"temperature": 0}, 0.5), ({"temperature": 1, "top_k": 1}, 0.5), ({"temperature": 0.6}, 1)],
)
def test_greedy_answers_get_sharper_labels(toy, tmp_path, sampling, temperature):
    job = make_job(tmp_path, toy(), [row(12)]).model_copy(update={"sampling": Sampling(**sampling)})
    assert job.recipe.soft_labels.temperature == temperature
    assert job.model_copy(update={"soft_labels": False}).recipe.soft_labels is None
