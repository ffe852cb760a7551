"""Trains a small MAFormer in a plain PyTorch loop.

    python examples/train_maformer.py [DATA] [--epochs N]

Without DATA it uses synthetic motion. On a GPU, batches are drawn there and every block runs on the fused kernels.
"""

import argparse

import torch

from fastfusion import data, models

BATCH_SIZE = 16


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small MAFormer.")
    parser.add_argument("data", nargs="?", help="a dataset or a folder of class folders")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dataset = data.load(arguments.data, modalities=("skeleton",)) if arguments.data else data.synthetic()
    print(f"{dataset.kind} data. {dataset.split_rule}")
    train, test, labels = dataset.splits["train"], dataset.splits["test"], torch.tensor(dataset.labels, device=device)
    sampler = data.SkeletonSampler(dataset, data.Sampling(frames=24), device=device)

    layout, channels = dataset.format.layout, len(dataset.format.channels)
    assert layout is not None
    model = models.MAFormer(len(dataset.classes), layout, in_channels=channels, widths=(32, 64)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    steps = arguments.epochs * -(-len(train) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps, pct_start=0.15, cycle_momentum=False)

    for epoch in range(arguments.epochs):
        losses = []
        for batch, clips in sampler.batches(train, BATCH_SIZE, epoch=epoch):  # [B,C,T,V,P], augmented
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = torch.nn.functional.cross_entropy(model(batch), labels[clips])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        print(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}")

    model.eval()
    with torch.inference_mode():
        predicted = torch.cat([model(batch).argmax(dim=1) for batch, _ in sampler.batches(test, BATCH_SIZE)])
    print(f"test top-1: {(predicted == labels[test]).float().mean():.1%}")


if __name__ == "__main__":
    main()
