"""Checks the kernels on a run's own model and first batch, before they touch its weights."""

from functools import partial

import torch

from fastfusion import backend
from fastfusion.data import Dataset
from fastfusion.data.loading.cache import cache_folder
from fastfusion.errors import InputError
from fastfusion.runtime.graphs import to_device
from fastfusion.runtime.hardware import arithmetic, tuned_convolutions
from fastfusion.tasks.base import Draw
from fastfusion.training.engine.learner import Learner
from fastfusion.training.engine.monitor import Monitor
from fastfusion.training.engine.order import epoch_order


def check_kernels(learner: Learner, dataset: Dataset, monitor: Monitor) -> list[str]:
    """After a fault in any process, all leave the kernels for good. It then says so, and returns that note."""
    faults = learner.world.gather(_fault(learner, dataset, monitor))
    if not (fault := next(filter(None, faults), None)):
        return []
    finding = f"kernels fail their check on this machine ({fault})"
    if backend.current_backend() == "fused":
        raise InputError(f"the {finding}, and the backend is 'fused'")
    backend.kernel_fault = fault
    note = f"The {finding}, so this run uses plain PyTorch. Set FASTFUSION_BACKEND=reference to evaluate or predict."
    monitor.say_once(note)
    return [note]


def _fault(learner: Learner, dataset: Dataset, monitor: Monitor) -> str | None:
    if not backend.takes_kernels(torch.empty(0, dtype=learner.dtype, device=learner.world.device)):
        return backend.kernel_fault if backend.current_backend() == "auto" else None
    from fastfusion.verify.self_check import first_fault  # a run on a CPU need not load the cases

    monitor.say_once("Checking the kernels on this model. The first time, that includes compiling them.")
    fault = first_fault(partial(_rehearse, learner, dataset), cache_folder() / "checked-kernels")
    torch.cuda.empty_cache()  # the steps run on another stream, which could not reuse this memory
    return fault


def _rehearse(learner: Learner, dataset: Dataset) -> None:
    """The run's first batch through a step, a validation and the final evaluation, if the run has those.

    It uses a copy of the model in this process alone, so nothing changes.
    """
    task, recipe, device = learner.task, learner.task.recipe, learner.world.device
    clips = learner.world.share(epoch_order(recipe, dataset.splits["train"], dataset.labels, 0)[0])
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        fetched = to_device(learner.feed.fetch(clips, Draw(recipe.seed)), device)
        model = learner.copy_of_model().train()
        with tuned_convolutions():  # cuDNN keeps the first algorithm that it chooses for a shape
            learner.loss(model, fetched, torch.from_numpy(dataset.labels[clips]).to(device))[0].backward()
        inputs, validates = learner.feed.assemble(fetched), dataset.splits["val"].size
        if validates:
            with torch.no_grad(), tuned_convolutions(), arithmetic(device, learner.dtype):
                task.logits(model.eval(), inputs)
        if validates or recipe.test:
            with torch.no_grad(), arithmetic(device, torch.float32):
                task.logits(task.for_inference(model), inputs)
