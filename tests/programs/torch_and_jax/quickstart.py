"""A function to train and one to test, with a scheduler and a checkpoint after each epoch."""

import torch
from _common import make_table, save, set_up
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def train(loader, model, loss_fn, optimizer):
    model.train()
    for number, (x, y) in enumerate(loader):
        loss = loss_fn(model(x.to("cpu")), y.to("cpu"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if number % 50 == 0:
            print(f"batch {number}: loss {loss.item():.4f}")


def test(loader, model, loss_fn):
    model.eval()
    with torch.no_grad():
        return sum(loss_fn(model(x), y).item() for x, y in loader) / len(loader)


if __name__ == "__main__":
    set_up(1)
    rows = TensorDataset(*map(torch.from_numpy, make_table(7000)))
    train_rows, test_rows = random_split(rows, [6380, 620])
    train_loader = DataLoader(train_rows, 64, shuffle=True, num_workers=1)
    test_loader = DataLoader(test_rows, 64)
    hidden = [nn.Linear(20, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2)]
    model = nn.Sequential(*hidden, nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))
    loss_fn = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    losses = []
    for _ in range(2):
        train(train_loader, model, loss_fn, optimizer)
        losses.append(test(test_loader, model, loss_fn))
        scheduler.step()
        torch.save(model.state_dict(), "model.pt")
    save(weights=model, optimizer=optimizer, losses=losses)
