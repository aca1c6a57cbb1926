"""scikit-learn's digits, a small network for them, and a training loop."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn


def split_digits() -> list[Tensor]:
    """Training images, held-out images, and the labels of each."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, random_state=0, stratify=labels)
    return [torch.from_numpy(part) for part in parts]


def network(width: int = 256) -> nn.Module:
    hidden = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def train(
    model: nn.Module, images: Tensor, labels: Tensor, epochs: int = 20, batch_size: int = 64
) -> list[float]:
    """Gives each epoch's mean loss."""
    optimizer, means = torch.optim.Adam(model.parameters(), 3e-3), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        total = 0.0
        for batch in torch.randperm(len(images)).split(batch_size):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        schedule.step()
        means.append(total / len(images))
    return means


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (model(images).argmax(1) == labels).float().mean().item()
