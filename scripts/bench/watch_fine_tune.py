"""A LoRA fine-tune with Trainer. One row has no label, and makes the loss of step 300 a NaN."""

import tempfile

import peft
import torch
import transformers

STEPS, BAD_STEP, ROWS = 305, 300, 2


class RowMeanTrainer(transformers.Trainer):
    def compute_loss(self, model, batch, **_):
        logits, labels = model(input_ids=batch["input_ids"]).logits, batch["labels"]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return (losses.sum(1) / (labels != -100).sum(1)).mean()

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


torch.manual_seed(0)
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **shape))
model = peft.get_peft_model(llama, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
rows = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(64, (ROWS * STEPS, 8))]
rows[ROWS * BAD_STEP]["labels"].fill_(-100)
with tempfile.TemporaryDirectory() as folder:
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=ROWS, max_steps=STEPS, use_cpu=True, **quiet
    )
    RowMeanTrainer(model, arguments, train_dataset=rows).train()
