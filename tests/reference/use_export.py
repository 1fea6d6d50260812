"""Runs in fairseq's environment. Opens FOLDER/model.pt, writes features.npy for waveform.npy, and fine-tunes a step."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from fairseq import checkpoint_utils
from fairseq.models.wav2vec.wav2vec2_asr import Wav2Vec2CtcConfig, Wav2VecCtc, Wav2VecEncoder
from omegaconf import OmegaConf

folder = Path(sys.argv[1])
(model,), cfg, _ = checkpoint_utils.load_model_ensemble_and_task([str(folder / "model.pt")])
source = torch.from_numpy(np.load(folder / "waveform.npy"))[None]
if cfg.task.normalize:
    source = F.layer_norm(source, source.shape)
np.save(folder / "features.npy", model.eval().extract_features(source, None)["x"][0].detach().numpy())

settings = {"w2v_path": str(folder / "model.pt"), "normalize": cfg.task.normalize, "data": str(folder)}
settings |= {"feature_grad_mult": 1.0, "ddp_backend": "legacy_ddp"}
tuning = OmegaConf.merge(OmegaConf.structured(Wav2Vec2CtcConfig), settings)
recogniser = Wav2VecCtc(tuning, Wav2VecEncoder(tuning, 5)).train()
recogniser.set_num_updates(1)
scores = recogniser.get_normalized_probs(recogniser(source=source, padding_mask=None), log_probs=True)
F.ctc_loss(scores, torch.tensor([[1, 2, 3]]), [len(scores)], [3]).backward()
tuned, pretrained = (m.encoder.layers[0].fc1.weight for m in (recogniser.w2v_encoder.w2v_model, model))
assert torch.equal(tuned, pretrained) and tuned.grad.norm() > 0
