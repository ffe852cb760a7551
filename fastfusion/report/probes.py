"""The extra passes of the model that the report needs. Each takes a bounded number of clips."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax
from sklearn.manifold import TSNE

from fastfusion.inference.classifier import Classifier
from fastfusion.inference.evaluation import Evaluation
from fastfusion.tasks.base import Probes

MAX_CLIPS = 600
MAX_SKELETONS = 12
MIN_POINTS = 4  # for a t-SNE


@dataclass(frozen=True)
class Embedding:
    points: np.ndarray  # [N,2]
    groups: np.ndarray  # [N], indices into `names`
    names: tuple[str, ...]


@dataclass(frozen=True)
class AttentionSample:
    label: str
    poses: np.ndarray  # [T,V,C]
    weights: np.ndarray  # [V,V]


def sample_rows(evaluation: Evaluation) -> np.ndarray:
    """All of the evaluation's rows, or a fixed random part of them."""
    return np.sort(np.random.default_rng(0).permutation(len(evaluation.logits))[:MAX_CLIPS])


@torch.no_grad()
def embed(classifier: Classifier, evaluation: Evaluation) -> dict[str, Embedding]:
    """A t-SNE of the clips by "class" and, if the model has features for several, by "modality"."""
    selection, rows = evaluation.selection, sample_rows(evaluation)
    if len(rows) < MIN_POINTS or not isinstance(classifier.task, Probes):
        return {}
    batches = classifier.batches(classifier.feed(selection.dataset), selection.clips[rows])
    parts = [classifier.task.features(classifier.model, inputs) for inputs in batches]
    features = {name: torch.cat([part[name] for part in parts]).flatten(1).float().cpu().numpy() for name in parts[0]}
    embeddings = {"class": Embedding(_tsne(features.pop("clip")), selection.labels[rows], evaluation.classes)}
    if len(features) > 1:
        vectors, groups = np.concatenate(list(features.values())), np.arange(len(features)).repeat(len(rows))
        present = np.isfinite(vectors).all(axis=1)
        embeddings["modality"] = Embedding(_tsne(vectors[present]), groups[present], tuple(features))
    return embeddings


def accuracy_by_frame_count(classifier: Classifier, evaluation: Evaluation) -> dict[int, float]:
    selection, rows = evaluation.selection, sample_rows(evaluation)
    tasks = classifier.task.at_frame_counts(classifier.model) if isinstance(classifier.task, Probes) else {}
    accuracies = {}
    for frames, task in tasks.items():
        feed = task.feed(selection.dataset, classifier.model, classifier.device, training=False)
        logits = classifier.logits(feed, selection.clips[rows])
        accuracies[frames] = float((logits.argmax(axis=1) == selection.labels[rows]).mean())
    return accuracies


@torch.no_grad()
def attention_samples(classifier: Classifier, evaluation: Evaluation) -> list[AttentionSample]:
    """For classes spread over the list, the clip in which the model sees its class most clearly."""
    selection = evaluation.selection
    if selection.dataset.skeleton is None or not isinstance(classifier.task, Probes):
        return []
    feed, probabilities = classifier.feed(selection.dataset), softmax(evaluation.logits, axis=1)
    labels = np.unique(selection.labels)
    samples = []
    for label in labels[np.linspace(0, len(labels) - 1, min(len(labels), MAX_SKELETONS)).round().astype(int)]:
        clip = selection.clips[np.where(selection.labels == label, probabilities[:, label], -1).argmax()]
        (inputs,) = classifier.batches(feed, np.array([clip]))
        weights = classifier.task.joint_attention(classifier.model, inputs)
        if weights is None:
            return []
        samples.append(AttentionSample(evaluation.classes[label], selection.dataset.skeleton[clip][0], weights))
    return samples


def _tsne(vectors: np.ndarray) -> np.ndarray:
    # A random start, because PCA's fails on a model that has learned nothing and gives identical features.
    tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), init="random", max_iter=500, random_state=0)
    return tsne.fit_transform(np.nan_to_num(vectors))
