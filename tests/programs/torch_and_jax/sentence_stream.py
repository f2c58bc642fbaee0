"""An IterableDataset that shards itself, padded by a `collate_fn`, for a recurrent network."""

import random

import torch
from _common import save, set_up
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Sentences(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for number in range(worker.id, 1000, worker.num_workers):
            yield torch.randint(1, 100, (random.randint(8, 12),)), number % 2


def pad(examples):
    words, labels = zip(*examples, strict=True)
    return pad_sequence(words), [len(each) for each in words], torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.read, self.decide = nn.Embedding(100, 32), nn.GRU(32, 64), nn.Linear(64, 2)

    def forward(self, words, lengths):
        _, state = self.read(pack_padded_sequence(self.embed(words), lengths, enforce_sorted=False))
        return self.decide(state[-1])


if __name__ == "__main__":
    set_up(3)
    loader = DataLoader(Sentences(), 16, collate_fn=pad, num_workers=2, persistent_workers=True)
    model, total = Classifier(), 0.0
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
    for _ in range(2):
        for words, lengths, labels in loader:
            model.zero_grad()
            loss = nn.functional.cross_entropy(model(words, lengths), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
    save(weights=model, optimizer=optimizer, losses=total)
