"""Real models from the Hugging Face hub run, and `check` reports no false positive on them."""

import numpy as np
import onnx
import pytest

import refkern

pytestmark = pytest.mark.slow
MINILM, VOICES = "Xenova/all-MiniLM-L6-v2", "rhasspy/piper-voices"


def download_model(repository, file):
    return pytest.importorskip("huggingface_hub").hf_hub_download(repository, file)


def generate_sentences():
    """Two items, the second of them padded."""
    mask = (np.arange(32) < np.array([[32], [19]])).astype(np.int64)
    words = np.random.default_rng(0).integers(1000, 30000, mask.shape)
    return {"input_ids": words * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def build_phoneme_inputs(noise):
    """Piper's ids for "hello": 1 opens, 2 closes, and 0 separates."""
    ids = np.int64([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([noise, 1, noise])}


def optimize_bert(source, target):
    pytest.importorskip("sympy")
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(target))
    return target


def assert_no_false_positive(path, inputs):
    model = refkern.load(path)
    assert all(np.isfinite(y).all() for y in model.run(inputs).values())
    refkern.check(model, inputs, against="onnxruntime").raise_for_errors()
    return {node.op for node in model.graph.nodes}


def test_minilm():
    assert_no_false_positive(download_model(MINILM, "onnx/model.onnx"), generate_sentences())


def test_quantized_minilm():
    assert "MatMulInteger" in assert_no_false_positive(
        download_model(MINILM, "onnx/model_quantized.onnx"), generate_sentences()
    )


def test_optimized_minilm(tmp_path):
    path = optimize_bert(download_model(MINILM, "onnx/model.onnx"), tmp_path / "optimized.onnx")
    assert {"Attention", "SkipLayerNormalization", "BiasGelu"} <= assert_no_false_positive(path, generate_sentences())


def test_fused_source_differs_from_quantized_model_only_by_its_quantization_loss(tmp_path):
    fused = optimize_bert(download_model(MINILM, "onnx/model.onnx"), tmp_path / "optimized.onnx")
    report = refkern.diff(fused, download_model(MINILM, "onnx/model_quantized.onnx"), generate_sentences())
    assert [finding.kind for finding in report.findings] == ["quantization-loss"]
    # ONNX Runtime gives 37.4% on these random tokens.
    assert report.to_json()["output_errors"]["last_hidden_state"] == pytest.approx(0.374, abs=0.02)


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("encoder.layer.0.attention.output.LayerNorm.weight", -1),
        ("encoder.layer.1.attention.output.LayerNorm.weight", 0),
        ("encoder.layer.4.attention.self.query.bias", 3),
    ],
)
def test_wrong_constant_in_quantized_model_is_attributed_to_its_consumer(name, factor):
    faulty = onnx.load(download_model(MINILM, "onnx/model_quantized.onnx"))
    (constant,) = (tensor for tensor in faulty.graph.initializer if tensor.name == name)
    constant.CopyFrom(onnx.numpy_helper.from_array(factor * onnx.numpy_helper.to_array(constant), name))
    (error,) = refkern.diff(download_model(MINILM, "onnx/model.onnx"), faulty, generate_sentences()).errors
    assert name in faulty.graph.node[error.nodes[0].index].input


@pytest.mark.parametrize("noise", [0.0, 0.667])
def test_piper_voice(noise):
    assert_no_false_positive(
        download_model(VOICES, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), build_phoneme_inputs(noise)
    )
