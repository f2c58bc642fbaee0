"""Parts for the PyTorch cases. A sleep in the model stands in for the work of a GPU."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH = 16
torch.set_num_threads(1)


class Busy(nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return x


def network(seconds):
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), Busy(seconds), nn.Linear(32, 1))


def table(batches, size=32, **options):
    rows = torch.rand(batches * size, WIDTH)
    return DataLoader(TensorDataset(rows, rows[:, :1]), size, **options)


def stepper(model):
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y):
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def trainer(loader, seconds, epochs=1):
    step = stepper(network(seconds))

    def train():
        for _ in range(epochs):
            for x, y in loader:
                step(x, y)

    return train


def lightning_module(seconds):
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(seconds)

        def training_step(self, batch, index):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Regressor()


class WithLoss(nn.Module):
    """As Hugging Face's `Trainer` wants a model."""

    def __init__(self, seconds):
        super().__init__()
        self.net = network(seconds)

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.net(x), labels)}
