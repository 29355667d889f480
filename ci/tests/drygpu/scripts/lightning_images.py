"""A convolutional network under Lightning, with workers that load its data."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        features = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        self.network = nn.Sequential(*features, nn.Flatten(), nn.Linear(64, 10))

    def training_step(self, batch, _):
        logits = self.network(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log_dict({"loss": loss, "right": (logits.argmax(1) == batch[1]).float().mean()})
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


if __name__ == "__main__":
    data = TensorDataset(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))
    loader = DataLoader(data, batch_size=32, num_workers=1, pin_memory=True)
    trainer = lightning.Trainer(precision="16-mixed", default_root_dir=sys.argv[1], max_epochs=9)
    trainer.fit(Classifier(), loader, loader)
