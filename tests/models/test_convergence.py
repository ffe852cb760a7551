"""A MAFormer learns a task through the kernels, and along the same path as through the reference."""

import copy

import torch
from torch.nn import functional as F

from fastfusion import layouts, models, use_backend
from fastfusion.kernels.runtime.launch import launches
from fastfusion.runtime.hardware import without_tf32

STAR = layouts.Layout("star", (0,) * 5, tuple((joint,) for joint in range(5)), (0,), ())
STEPS, CLASSES = 18, 3


def clips(repeats, device):
    """Noise, in which a clip of class c swings along axis c."""
    labels = torch.arange(CLASSES).repeat(repeats)
    x = 0.5 * torch.randn(len(labels), 3, 6, 5, 1)
    x[torch.arange(len(labels)), labels] *= 3
    return x.to(device), labels.to(device)


def fit(model, batches):
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.8), []
    for x, labels in batches:
        loss = F.cross_entropy(model(x), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_the_kernels_converge_as_the_reference_does(device):
    model = models.MAFormer(CLASSES, STAR, widths=(8,), groups=1, heads=1, mag=False).to(device)
    exact, batches = copy.deepcopy(model).double(), [clips(1, device) for _ in range(STEPS)]
    unseen, labels = clips(30, device)
    launches.clear()
    with use_backend("fused"), without_tf32(torch.backends.cudnn.conv):
        losses = fit(model, batches)
    assert launches["csa_input_gradient"] == launches["score_gradients"] == STEPS
    with use_backend("reference"):
        exact_losses = fit(exact, [(x.double(), y) for x, y in batches])
        logits, exact_logits = model.eval()(unseen), exact.eval()(unseen.double())

    assert losses[-3:].mean() < 0.1 * losses[0]
    assert (logits.argmax(1) == labels).float().mean() > 0.9
    torch.testing.assert_close(losses, exact_losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(logits, exact_logits, rtol=0, atol=1e-4, check_dtype=False)
