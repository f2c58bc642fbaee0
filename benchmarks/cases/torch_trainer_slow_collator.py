"""Hugging Face's Trainer accumulates gradients, and its collator tokenizes every batch."""

import time

import _torch_parts
import torch
import transformers

CAUSE = "input"
STAGE = None
FUNCTION = "Tokenizing"
LINE = "time.sleep"


class Tokenizing:
    def __call__(self, rows):
        time.sleep(0.02)
        return transformers.default_data_collator(rows)


def build(workdir, fixed=False):
    rows = [{"x": row, "labels": row[:1]} for row in torch.rand(400, _torch_parts.WIDTH)]
    options = transformers.TrainingArguments(
        workdir,
        num_train_epochs=2,
        gradient_accumulation_steps=5,
        eval_strategy="epoch",
        dataloader_num_workers=4 * fixed,
        dataloader_pin_memory=False,
    )
    return transformers.Trainer(
        _torch_parts.WithLoss(0.008), options, Tokenizing(), rows, rows[:24]
    ).train
