"""A w2v-BERT recogniser with transformers' adapter, whose head has fewer frames than its encoder."""

import numpy as np
import pytest
import transformers

from tests.families import inputs_for, save_recogniser
from tests.helpers import DEVICES, relative_error, saved_state, waveform, weights_of
from tests.test_family_runs import run
from w2v_xla import W2vError, convert_model, load_model

KIND = "w2v-bert, adapter"


@DEVICES
@pytest.mark.parametrize("layers", [1, 2])
def test_its_emissions_are_transformers_for_any_number_of_frames(layers, device, tmp_path):
    theirs = save_recogniser(KIND, tmp_path, num_adapter_layers=layers)
    clips = [waveform(560 + 320 * frames, frames) for frames in range(8, 12)]
    for clip, ours in zip(clips, load_model(tmp_path, device=device).emissions(clips), strict=True):
        expected = theirs(inputs_for(tmp_path, clip)).logits[0].log_softmax(1).detach()
        assert ours.shape == expected.shape and relative_error(ours, expected) < 1e-4


def test_a_long_recordings_windows_and_words_keep_their_places(tmp_path):
    save_recogniser(KIND, tmp_path)
    model, clip = load_model(tmp_path), waveform(45 * 16_000)
    (emissions,), words = model.emissions([clip]), model.transcribe(clip).words
    assert (len(model.features(clip)), len(emissions)) == (2_249, 1_125)
    spoken = np.flatnonzero(emissions.argmax(1) > 1)  # Neither the blank nor the space.
    assert words[-1].end == pytest.approx(0.04 * (spoken[-1] + 1)) and words[-1].end > 44


def test_the_adapter_is_a_part_of_the_head(transcribed, tmp_path, caplog):
    save_recogniser(KIND, source := tmp_path / "source")
    before, name = weights_of(source), "subsampling.0.residual.conv.weight"
    run("ctc_1h", source, transcribed, tmp_path / "kept", "ctc.freeze_fraction=1")
    assert 0 < relative_error(saved_state(tmp_path / "kept").model[name], before[name]) < 0.1
    assert "frames where it has 6" in caplog.text  # And the encoder 12.
    run("ctc_1h", source, transcribed, tmp_path / "new", "ctc.new_head=true")
    assert relative_error(saved_state(tmp_path / "new").model[name], before[name]) > 0.5

    convert_model(tmp_path / "kept", tmp_path / "out", "hf")
    again, clip = transformers.AutoModelForCTC.from_pretrained(tmp_path / "out"), waveform(4_000)
    expected = again(inputs_for(tmp_path / "out", clip)).logits[0].log_softmax(1).detach()
    assert relative_error(load_model(tmp_path / "kept").emissions([clip])[0], expected) < 1e-4

    run("data2vec_continue", source, transcribed, tmp_path / "continued")
    convert_model(tmp_path / "continued", tmp_path / "encoder", "hf")
    encoder, info = transformers.AutoModel.from_pretrained(tmp_path / "encoder", output_loading_info=True)
    assert encoder.adapter is None and not any(info.values())


def test_an_adapter_without_a_head_is_refused(tmp_path):
    save_recogniser(KIND, tmp_path).base_model.save_pretrained(tmp_path)
    with pytest.raises(W2vError, match="add_adapter is supported only in a Wav2Vec2BertForCTC"):
        load_model(tmp_path)
