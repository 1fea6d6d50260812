"""Runs in fairseq's environment, in a folder that tests/test_ctc_fairseq.py has filled.

fairseq's own trainer fine-tunes by recipe.json on the batches of batches.pt. This writes what it drew and computed to
notes.pt, with its checkpoint tuned.pt, and the letters that it hears with export/ours.pt.
"""

import json
import os
import sys

import numpy as np
import torch
from fairseq import checkpoint_utils
from fairseq.data.data_utils import collate_tokens, post_process
from omegaconf import OmegaConf

from benchmarks import fairseq_trainer

fairseq_trainer.SCHEMAS |= fairseq_trainer.CTC_SCHEMAS
os.chdir(sys.argv[1])
torch.manual_seed(0)
np.random.seed(0)
with open("recipe.json") as file:
    recipe = json.load(file)
OmegaConf.save(fairseq_trainer.whole_config(recipe), "whole.yaml", resolve=False)
trainer = fairseq_trainer.make_trainer(recipe)
model, dictionary = trainer.get_model(), trainer.task.target_dictionary
encoder, steps = model.w2v_encoder.w2v_model, []
apply_mask = encoder.apply_mask


def noting_masks(*args, **kwargs):
    x, mask = apply_mask(*args, **kwargs)
    steps[-1] |= {"mask": mask, "channel_mask": (x == 0).all(1)}
    return x, mask


def save(name):
    trainer.consolidate_optimizer()
    trainer.cfg.model.base_layers = 0  # Saving asks for it.
    trainer.save_checkpoint(name, {"train_iterator": {"epoch": 1}})


def heard(model, dictionary, waveform):
    logits = model.eval()(source=waveform[None], padding_mask=None)["encoder_out"][:, 0]
    outputs = logits.argmax(1).unique_consecutive()
    return post_process(dictionary.string(outputs[outputs != 0]), "letter").split()


encoder.apply_mask = noting_masks
trainer.get_criterion().register_forward_hook(lambda _, given, result: steps[-1].update(loss=result[0].item()))
for key, weight in model.named_parameters():
    weight.register_hook(lambda gradient, key=key: steps[-1]["gradients"].update({key: gradient.clone()}))
trainer.optimizer.zero_grad()
save("initial.pt")
for waveforms, lengths, texts in torch.load("batches.pt"):
    steps.append({"gradients": {}})
    labels = [dictionary.encode_line(" ".join(f"{text} ".replace(" ", "|")), append_eos=False).long() for text in texts]
    inputs = {"source": waveforms, "padding_mask": torch.arange(waveforms.shape[1]) >= lengths[:, None]}
    sample = {"id": torch.arange(len(texts)), "net_input": inputs, "target": collate_tokens(labels, dictionary.pad())}
    trainer.train_step([sample])
save("tuned.pt")
(ours,), _, task = checkpoint_utils.load_model_ensemble_and_task(["export/ours.pt"])
words = {
    "tuned.pt": heard(model, dictionary, waveforms[0]),
    "ours.pt": heard(ours, task.target_dictionary, waveforms[0]),
}
torch.save({"steps": steps, "words": words}, "notes.pt")
