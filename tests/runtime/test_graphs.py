"""Graphs and their memory go when their owners go, and never in the middle of a capture."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch

from fastfusion import nn, training
from fastfusion.runtime.cpu_replay import Replayed
from fastfusion.runtime.graphs import Graphed, capturing
from tests.tiny_runs import skeleton_files, train, train_ucfformer


@pytest.fixture
def made(trained, monkeypatch):
    """Weak references to each new graph and module, with the garbage collector off."""
    references = []
    for kind in (Graphed, Replayed, torch.nn.Module):

        def noting(self, *arguments, original=kind.__init__, **options):
            references.append(weakref.ref(self))
            original(self, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", noting)
    gc.disable()
    yield references
    gc.enable()


def alive(references):
    assert references
    return {type(reference()).__name__ for reference in references if reference() is not None}


@pytest.mark.parametrize("run", [train, train_ucfformer])
def test_a_finished_run_leaves_no_graph_or_model(run, made, clips, tmp_path):
    run(tmp_path, clips, "validation=0.3")
    assert alive(made) == set()


def test_a_dropped_predictor_leaves_no_graph_or_model(made, trained, clips):
    predictor = training.Predictor(trained)
    predictor.predict(skeleton_files(clips)[0])
    assert {"Graphed", "Replayed"} & alive(made)
    del predictor
    assert alive(made) == set()


def test_a_copied_norm_goes_with_its_last_reference_and_its_layer_can_be_copied_alone(made):
    norm = copy.deepcopy(nn.BatchNormAct(3))
    layer, reference = copy.deepcopy(norm.layer), weakref.ref(norm)
    assert norm.layer.weight is norm.weight is not layer.weight
    del norm
    assert reference() is None
    assert torch.equal(layer.weight, torch.ones(3))


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", nullcontext)
    with pytest.raises(KeyError), capturing(None):
        collecting = gc.isenabled()
        raise KeyError
    assert (collecting, gc.isenabled()) == (False, True)
