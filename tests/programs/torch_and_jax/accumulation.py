"""A transformer in mixed precision, with scaled, accumulated and clipped gradients."""

import torch
from _common import save, set_up
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCHES_PER_UPDATE = 3

if __name__ == "__main__":
    set_up(4)
    words = torch.randint(50, (4 * 135, 9))
    rows = TensorDataset(words[:, :-1], words[:, 1:])
    loader = DataLoader(rows, 4, shuffle=True, num_workers=1, persistent_workers=True)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 50))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu", growth_interval=30)
    for _ in range(2):
        for number, (x, y) in enumerate(loader, 1):
            with torch.autocast("cpu", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x).transpose(1, 2), y)
            scaler.scale(loss / BATCHES_PER_UPDATE).backward()
            if number % BATCHES_PER_UPDATE == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=True)
    with torch.inference_mode():
        scores = model.eval()(words[:4])
    save(weights=model, optimizer=optimizer, scaler=scaler, scores=scores)
