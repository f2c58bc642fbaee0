"""Lightning trains an autoencoder, with validation, a log, checkpoints and early stopping."""

import lightning
import torch
from _common import save, set_up
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 8))
        self.decoder = nn.Sequential(nn.Linear(8, 512), nn.Dropout(0.1), nn.Linear(512, 256))

    def training_step(self, x, index):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(x)), x)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, x, index):
        self.log("val_loss", nn.functional.mse_loss(self.decoder(self.encoder(x)), x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    set_up(6)
    rows = torch.rand(64 * 60, 256)
    train_loader = DataLoader(rows, 64, shuffle=True, num_workers=1, persistent_workers=True)
    model = Autoencoder()
    trainer = lightning.Trainer(
        max_epochs=2, logger=CSVLogger("logs"), callbacks=[EarlyStopping("val_loss")]
    )
    trainer.fit(model, train_loader, DataLoader(torch.rand(320, 256), 64))
    save(weights=model, optimizer=trainer.optimizers, losses=trainer.callback_metrics)
