"""Hugging Face's Trainer, which chooses Gloo by itself."""

import tiny
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    use_cpu=True,
    max_steps=tiny.STEPS,
    per_device_train_batch_size=4,
    learning_rate=0.01,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
data = [{"input_ids": row, "labels": row} for row in tiny.tokens()]
trainer = Trainer(tiny.language_model(), arguments, train_dataset=data)
trainer.train()
tiny.report(entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
