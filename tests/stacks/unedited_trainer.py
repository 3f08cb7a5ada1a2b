"""Hugging Face's Trainer on a ResNet, with no word of syncnorm: unedited_trainer.py FOLDER."""

import os
import sys

import torch
import transformers

ranks, folder = int(os.environ.get("WORLD_SIZE", 1)), sys.argv[1]
torch.manual_seed(0)
config = transformers.ResNetConfig(
    embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
)
model = transformers.ResNetForImageClassification(config).double()
images = torch.randn(8, 3, 16, 16, dtype=torch.float64) + torch.arange(8).view(-1, 1, 1, 1)
arguments = transformers.TrainingArguments(
    folder,
    use_cpu=True,
    per_device_train_batch_size=8 // ranks,  # Each step takes all the images, in whatever order.
    average_tokens_across_devices=False,  # Or it multiplies this model's loss by the ranks.
    max_steps=3,
    optim="sgd",
    learning_rate=0.1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
data = [{"pixel_values": image, "labels": index % 2} for index, image in enumerate(images)]
trainer = transformers.Trainer(model, arguments, train_dataset=data)
trainer.train()
if trainer.is_world_process_zero():
    torch.save(model, f"{folder}/model-{ranks}.pt")
