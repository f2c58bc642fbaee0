"""Hugging Face's Trainer teaches a tiny BERT to classify, and evaluates it after each epoch."""

import torch
import transformers
from _common import save, set_up


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(axis=1) == result.label_ids).mean()}


if __name__ == "__main__":
    set_up(7)
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(1, 99, (440, 16))]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config)
    options = transformers.TrainingArguments(
        "output",
        num_train_epochs=2,
        eval_strategy="epoch",
        logging_steps=20,
        dataloader_num_workers=1,
        dataloader_persistent_workers=True,
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model, options, train_dataset=rows[:400], eval_dataset=rows[400:], compute_metrics=accuracy
    )
    outcome = trainer.train()
    save(weights=model, optimizer=trainer.optimizer, losses=outcome.training_loss)
