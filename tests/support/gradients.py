"""The gradients of a published model, as our engine has them."""

import numpy as np
import torch

from shoestring.data.sampling.batches import IGNORED, Sample
from shoestring.engine.step import Engine
from shoestring.models.build import build_model
from shoestring.models.loading import weight_sources
from shoestring.models.saved import describe
from shoestring.planning.plan import Job
from shoestring.planning.planner import fastest_within
from shoestring.settings.run_config import OptimizerConfig
from shoestring.store.store import Store


def sample(length, source="data"):
    ids = np.random.default_rng(length).integers(0, 300, length + 1)
    ids[:4] = 7  # a shared prompt
    made = Sample.of(ids)._replace(source=source)
    made.targets_S[:4] = IGNORED
    return made


def gradients(folder, batch, micro_batch, **job):
    config = describe(folder, "")[0]
    job = Job(build_model(config), OptimizerConfig("adamw"), len(batch), 24, **job)
    store = Store()
    for source in weight_sources(job.weights, [folder / "model.safetensors"], config, "").values():
        store.adopt(*source)
    engine = Engine(job, store, fastest_within(job, 2**32, micro_batch).plan(0))
    outcome = engine.gradients(batch)
    found = {w.spec.name: store.read(w.gradient, w.spec.rows).clone() for w in job.model.trained}
    return outcome, engine.measures, found


def assert_same_gradients(found, model):
    for name, gradient in found.items():
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, rtol=1e-3, atol=1e-5)
