"""PyTorch jobs for a real GPU, each meant to take about a second an epoch on a large card.

A job takes `fixed`, and returns a function that trains for some epochs. Its `cause` is
model-labelled.
"""

import io
import itertools
import time

import numpy as np
import torch
from labels import label
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

GPU = "cuda"


def convnet(width, depth=6, front=()):
    sizes = itertools.pairwise([3, *[width] * depth])
    body = [part for pair in sizes for part in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*front, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def mlp():
    return nn.Sequential(
        nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def rows(count, *shape):
    return TensorDataset(torch.rand(count, *shape), torch.arange(count) % 10)


class Batches(Dataset):
    """Gives whole batches, each after a wait for storage."""

    def __init__(self, count, pause_s, *shape, dtype=torch.float32):
        self.count, self.pause_s = count, pause_s
        self.batch = (torch.rand(shape) * 2).to(dtype), torch.arange(shape[0]) % 10

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.pause_s:
            time.sleep(self.pause_s)
        return self.batch


def pictures(count, pause_s=0, **options):
    return DataLoader(Batches(count, pause_s, 64, 3, 64, 64), None, **options)


def training(model, loader, after_step=None, after_epoch=None, device=GPU, non_blocking=False):
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def train(epochs):
        for _ in range(epochs):
            for x, y in loader:
                x = x.to(device, non_blocking=non_blocking)
                y = y.to(device, non_blocking=non_blocking)
                optimizer.zero_grad()
                loss = cross_entropy(model(x.float()), y)
                loss.backward()
                optimizer.step()
                if after_step:
                    after_step(loss)
            if after_epoch:
                after_epoch()
        loss.item()

    return train


@label("compute")
def reads_its_loss(fixed):
    return training(convnet(256), pictures(35), after_step=torch.Tensor.item)


@label("compute")
def blocking_copy_hides_the_loader(fixed):
    return training(convnet(256), pictures(35, 0.008))


@label("compute")
def queue_hides_loader_and_logging(fixed):
    loader = pictures(35, 0.005, pin_memory=True)
    return training(convnet(256), loader, lambda loss: time.sleep(0.004), non_blocking=True)


@label("compute")
def accumulates_in_half_precision(fixed):
    model, loader = convnet(384).to(GPU), pictures(32, pin_memory=True)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-4), torch.amp.GradScaler(GPU)

    def train(epochs):
        for _ in range(epochs):
            for number, (x, y) in enumerate(loader, 1):
                with torch.autocast(GPU, torch.float16):
                    loss = cross_entropy(model(x.to(GPU)), y.to(GPU)) / 2
                scaler.scale(loss).backward()
                if number % 2 == 0:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
        loss.item()

    return train


@label("input")
def loader_without_workers(fixed):
    options = {"num_workers": 8, "persistent_workers": True} if fixed else {}
    return training(convnet(128), pictures(30, 0.025, **options))


@label("input")
def loader_and_step_take_turns(fixed):
    options = {"num_workers": 2, "persistent_workers": True} if fixed else {}
    return training(convnet(256), pictures(20, 0.02, **options), after_step=torch.Tensor.item)


class Photos(Dataset):
    def __init__(self):
        from PIL import Image

        self.open, file = Image.open, io.BytesIO()
        coarse = np.random.default_rng(0).integers(0, 256, (80, 80, 3), dtype="uint8")
        Image.fromarray(coarse).resize((400, 400)).save(file, "JPEG")
        self.jpeg = file.getvalue()

    def __len__(self):
        return 64 * 24

    def __getitem__(self, index):
        photo = self.open(io.BytesIO(self.jpeg)).resize((64, 64))
        return torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255, index % 10


@label("input")
def two_workers_decode_photos(fixed):
    options = {"num_workers": 12 if fixed else 2, "persistent_workers": True, "pin_memory": True}
    return training(convnet(128), DataLoader(Photos(), 64, **options))


@label("small_batch")
def small_dense_model(fixed):
    size = 4096 if fixed else 64
    return training(mlp(), DataLoader(Batches(49152 // size, 0, size, 100), None))


@label("small_batch")
def deep_model_on_small_pictures(fixed):
    size = 256 if fixed else 16
    block = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(30)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.Sequential(nn.Conv2d(3, 64, 4, 4), *itertools.chain(*block), *head)
    return training(model, DataLoader(Batches(1280 // size, 0, size, 3, 32, 32), None))


class Reader(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused, self.head = is_fused, nn.Linear(128, 10)
        self.lstm = nn.LSTM(32, 128, batch_first=True) if is_fused else nn.LSTMCell(32, 128)

    def forward(self, x):
        if self.is_fused:
            return self.head(self.lstm(x)[0][:, -1])
        state = None
        for moment in x.unbind(1):
            state = self.lstm(moment, state)
        return self.head(state[0])


@label("small_batch")
def cell_in_a_python_loop(fixed):
    return training(Reader(fixed), DataLoader(Batches(25, 0, 64, 200, 32), None))


@label("interconnect")
def large_float_batches(fixed):
    data = Batches(50, 0, 256, 3, 224, 224, dtype=torch.uint8 if fixed else torch.float32)
    return training(convnet(16, 2, [nn.AvgPool2d(4)]), DataLoader(data, None))


@label("host")
def saves_after_each_step(fixed):
    model, spare = convnet(128), nn.Linear(2048, 2048)

    def save(loss):
        torch.save([model.state_dict(), spare.state_dict()], io.BytesIO())

    return training(model, pictures(30), None if fixed else save)


@label("host")
def logs_slowly_after_reading_its_loss(fixed):
    def log(loss):
        value = loss.item()
        time.sleep(0 if fixed else 0.02)
        return value

    return training(convnet(256), pictures(20), log)


@label("validation")
def validates_on_too_much(fixed):
    model, held_out = convnet(256), pictures(4 if fixed else 90)

    @torch.no_grad()
    def validate():
        return sum((model(x.to(GPU)).argmax(1) == y.to(GPU)).sum() for x, y in held_out).item()

    return training(model, pictures(12), after_epoch=validate)


@label("placement")
def model_left_on_the_cpu(fixed):
    return training(convnet(16, 3), pictures(20), device=GPU if fixed else "cpu")


@label("memory")
def keeps_a_tensor_of_each_step(fixed):
    kept = []

    def keep(loss):
        kept.append(loss.item() if fixed else loss.detach().repeat(2**25))

    return training(convnet(256), pictures(40), keep)


@label("compute")
def under_lightning(fixed):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = convnet(256)

        def training_step(self, batch, index):
            loss = cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-4)

    model, options = Classifier(), {"logger": False, "enable_checkpointing": False}
    return lambda epochs: lightning.Trainer(max_epochs=epochs, **options).fit(model, pictures(35))


@label("compute")
def under_the_hugging_face_trainer(fixed):
    import transformers

    shape = transformers.GPT2Config(n_layer=6, n_positions=256, vocab_size=8192)
    model = transformers.GPT2LMHeadModel(shape)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8192, (32 * 16, 256))]

    def train(epochs):
        options = transformers.TrainingArguments(
            num_train_epochs=epochs, per_device_train_batch_size=32, save_strategy="no"
        )
        transformers.Trainer(model, options, train_dataset=texts).train()

    return train


@label("compute")
def replays_cuda_graphs(fixed):
    return training(torch.compile(convnet(256), backend="cudagraphs"), pictures(35))
