"""A model with everything that one training step changes."""

import copy
import functools
import warnings
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastfusion.profiling import annotate
from fastfusion.recipes.optimizer import build_optimizer
from fastfusion.runtime.distributed import World
from fastfusion.runtime.graphs import Graphed
from fastfusion.runtime.hardware import arithmetic
from fastfusion.tasks.base import Feed, Inputs, Task

_LABELS = "learner.labels"


class Learner:
    """Owns the weights, their average, the optimiser and the loss scale, and steps them all in one CUDA graph."""

    def __init__(self, task: Task, model: nn.Module, feed: Feed, world: World, dtype: torch.dtype) -> None:
        recipe, device = task.recipe, world.device
        self.task, self.model, self.feed, self.world, self.dtype = task, model, feed, world, dtype
        self.average = self.copy_of_model().requires_grad_(False) if recipe.weight_average else None
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._rate = torch.zeros((), device=device)
        self._average_share = torch.zeros((), device=device)
        self._optimizer = build_optimizer(recipe.optimizer, list(self._parameters.values()), self._rate)
        self._scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self._criterion = functools.partial(nn.functional.cross_entropy, label_smoothing=recipe.label_smoothing)
        self._forward = model
        if world.distributed:
            self._forward = nn.parallel.DistributedDataParallel(model)
            # A 1×1 convolution's gradient differs only in the strides of axes of length 1, which costs nothing.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        step = functools.partial(Learner._step, weakref.proxy(self))
        # Processes meet new batch shapes at different steps, so they could not capture their collectives together.
        self.graphed = Graphed(step, device, enabled=recipe.cuda_graph and not world.distributed)

    @property
    def result(self) -> nn.Module:
        """The model that gets evaluated and saved."""
        return self.model if self.average is None else self.average

    def copy_of_model(self) -> nn.Module:
        # `deepcopy` refuses a tensor that was computed from weights, such as the one that `weight_norm` keeps.
        held = (x for module in self.model.modules() for x in vars(module).values() if isinstance(x, Tensor))
        computed = {id(x): x.detach().clone() for x in held if not x.is_leaf}
        return copy.deepcopy(self.model, computed).to(self.world.device)  # `to` joins an LSTM's weights for cuDNN

    def step(self, fetched: Inputs, labels: Tensor, number: int, rate: float) -> Tensor:
        """Takes step `number` of the run and returns [loss, accuracy] on the device, without waiting for it."""
        self._seed_torch(number)
        self._rate.fill_(rate)
        if self.average is not None:
            # A short memory at first, so that the random initial weights do not linger.
            self._average_share.fill_(max(1 - self.task.recipe.weight_average, 9 / (10 + number)))
        return self.graphed({**fetched, _LABELS: labels})

    def loss(self, model: nn.Module, fetched: Inputs, labels: Tensor) -> tuple[Tensor, Tensor]:
        """A step's forward pass through `model`: the loss and the logits."""
        with annotate("sample"):
            inputs = self.feed.assemble(fetched)
        with annotate("forward"), arithmetic(self.world.device, self.dtype):
            return self.task.loss(model, inputs, labels, self._criterion)

    def state(self) -> dict[str, Tensor]:
        tensors = _prefixed("model.", self.model.state_dict())
        if self.average is not None:
            tensors |= _prefixed("average.", self.average.state_dict())
        for name, parameter in self._parameters.items():
            tensors |= _prefixed(f"optimizer.{name}:", self._optimizer.state.get(parameter, {}))
        return tensors | _prefixed("scaler.", {k: torch.tensor(v) for k, v in self._scaler.state_dict().items()})

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        """Call before the first step: a captured graph would keep the optimiser's old tensors."""
        self.model.load_state_dict(_unprefixed("model.", tensors))
        if self.average is not None:
            self.average.load_state_dict(_unprefixed("average.", tensors))
        for name, parameter in self._parameters.items():
            for key, saved in _unprefixed(f"optimizer.{name}:", tensors).items():
                # Fused optimisers need each buffer in its parameter's memory format.
                like = parameter if saved.shape == parameter.shape else saved
                self._optimizer.state[parameter][key] = torch.empty_like(like, device=parameter.device).copy_(saved)
        if scaler := _unprefixed("scaler.", tensors):
            self._scaler.load_state_dict({key: value.item() for key, value in scaler.items()})

    def _seed_torch(self, number: int) -> None:
        """Makes dropout a function of the step, so that a checkpoint needs no generator state."""
        seed = (self.task.recipe.seed * 0x9E3779B97F4A7C15 + number * self.world.size + self.world.rank) % 2**64
        torch.default_generator.manual_seed(seed)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _step(self, fetched: Inputs) -> Tensor:
        labels = fetched.pop(_LABELS)
        loss, logits = self.loss(self._forward, fetched, labels)
        with annotate("backward"):
            self._scaler.scale(loss).backward()
        with annotate("optimizer"), torch.no_grad():
            if (clip_norm := self.task.recipe.optimizer.clip_norm) is not None:
                self._scaler.unscale_(self._optimizer)
                nn.utils.clip_grad_norm_(self._parameters.values(), clip_norm)
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad(set_to_none=True)
            if self.average is not None:
                self._update_average(self.average)
            return torch.stack([loss.float(), (logits.argmax(dim=1) == labels).float().mean()])

    def _update_average(self, average: nn.Module) -> None:
        averaged, current = (
            [t for t in m.state_dict().values() if t.is_floating_point()] for m in (average, self.model)
        )
        gaps = torch._foreach_sub(current, averaged)
        torch._foreach_mul_(gaps, self._average_share)
        torch._foreach_add_(averaged, gaps)


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _unprefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
