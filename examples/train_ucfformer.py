"""Trains a small UCFFormer on skeletons and inertial data in a plain PyTorch loop.

python examples/train_ucfformer.py [DATA] [--epochs N]      without DATA, on synthetic stick figures
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

from fastfusion import data, models, ops
from fastfusion.models.backbones import STGCN, DeepConvLSTM

BATCH = 16

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", nargs="?")
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
dataset = data.load(options.data, modalities=("skeleton", "inertial")) if options.data else data.synthetic()
if dataset.format.layout is None or dataset.inertial is None:
    parser.error("the data needs both skeletons and inertial data")
train, test = dataset.splits["train"], dataset.splits["test"]
labels = torch.tensor(dataset.labels, device=device)

backbones = {
    "skeleton": STGCN(dataset.format.layout, len(dataset.format.channels), widths=(16, 32)),
    "inertial": DeepConvLSTM(dataset.format.inertial_channels, filters=32, hidden=64),
}
model = models.UCFFormer(len(dataset.classes), backbones, dim=64, heads=4, layers=1).to(device)
statistics = dataset.inertial.channel_statistics(train)
sampler = data.MultimodalSampler(dataset, model.modalities, statistics=statistics, device=device)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
starts = range(0, len(train), BATCH)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, options.epochs * len(starts))

for epoch in range(options.epochs):
    order = np.random.default_rng(epoch).permutation(train)
    for start in starts:
        clips = order[start : start + BATCH]
        batch = sampler(clips, key=(0, epoch, start))
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits, similarity = model(*batch)
            paired = batch.mask[:, :1] & batch.mask[:, 1:]
            loss = F.cross_entropy(logits, labels[clips]) + 0.2 * ops.contrastive_loss(similarity, paired)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

model.eval()
with torch.no_grad():
    guesses = [model(*sampler(test[start : start + BATCH]))[0].argmax(1) for start in range(0, len(test), BATCH)]
print(f"top-1 on {len(test)} {dataset.kind} test clips: {(torch.cat(guesses) == labels[test]).float().mean():.1%}")
