"""Generated inputs exercise the model: its whole embedding table, padding, batch and windows."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import refkern
from refkern.inputs.binding import Feed
from refkern.inputs.generation import build_generator
from refkern.inputs.steps import build_next_feed


def load_model(text, **constants):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> model {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in constants.items())
    return refkern.load(proto)


def build_model_generator(model, **dim):
    return build_generator(model.graph, model.format, dim)


def load_decoder():
    """Its cache has a symbolic head size, which only the embedding's width of 16 determines."""
    text = """(int64[batch, n] ids, int64[batch, total] attention_mask, int64[batch, n] position_ids,
               float[batch, 1, past, head] past_key_0) => (float[batch, 1, total, head] present_key_0) {
        embedded = Gather(table, ids)
        key = Unsqueeze(embedded, one)
        present_key_0 = Concat<axis = 2>(past_key_0, key)
    }"""
    return load_model(text, table=np.ones((50, 16), np.float32), one=np.array([1]))


def test_ids_span_the_embedding_table():
    text = "(int32[1, 10] ids) => (float[1, 10, 4] y) { wide = Cast<to = 7>(ids) y = Gather(table, wide) }"
    ids = build_model_generator(load_model(text, table=np.ones((1000, 4), np.float32))).generate()["ids"]
    assert sorted(ids.ravel() // 100) == list(range(10))
    assert ids.max() == 999


def test_ids_fall_back_to_0_and_1_if_the_table_size_is_invalid():
    text = "(int64[10] ids) => (float[10, 4] y, float[10, 4] z) { y = Gather(t, ids) i = Add(ids, k) z = Gather(t, i) }"
    model = load_model(text, t=np.ones((100, 4), np.float32), k=np.array(90))
    assert set(build_model_generator(model).generate()["ids"]) == {0, 1}


def test_gathered_data_is_not_treated_as_indices():
    model = load_model("(float[100] x) => (float[3] y) { y = Gather(x, i) }", i=np.array([1, 2, 3]))
    assert build_model_generator(model).generate()["x"].min() < 0


def test_masks_are_padded_on_each_side():
    generator = build_model_generator(load_model("(int64[1, 6] mask) => (int64[1, 6] y) { y = Neg(mask) }"))
    masks = {style: generator.generate(style)["mask"].tolist() for style in generator.styles}
    assert masks["signed"] == [[1, 1, 1, 1, 0, 0]]
    assert masks["left-padded"] == [[0, 0, 1, 1, 1, 1]]
    assert masks["zero"] == [[1] * 6]


def test_dynamic_batch_is_above_1_unless_the_graph_requires_1():
    assert load_model("(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }").run()["y"].shape == (2, 3)
    model = load_model("(float[n, 3] x) => (float[3] y) { y = Reshape(x, shape) }", shape=np.array([3]))
    assert model.run()["y"].shape == (3,)


def test_dynamic_axis_is_longer_than_the_window():
    model = load_model(
        "(float[1, 1, n] x) => (float[1, 1, m] y) { y = Conv(x, w) }", w=np.ones((1, 1, 200), np.float32)
    )
    assert model.run()["y"].shape == (1, 1, 256 - 200 + 1)


def test_unknown_rank_follows_from_the_first_weights():
    text = "(float[] x) => (float[] y) { r = Relu(x) y = Conv(r, w) }"
    assert load_model(text, w=np.ones((7, 5, 3, 3), np.float32)).run()["y"].shape == (2, 7, 62, 62)


@pytest.mark.parametrize(("dim", "expected"), [({"n": 5, "m": 7}, (5, 7)), ({"batch": 3, "x:1": 4}, (3, 4))])
def test_dim_overrides_a_size(dim, expected):
    model = load_model("(float[n, m] x) => (float[n, m] y) { y = Neg(x) }")
    assert build_model_generator(model, **dim).shapes == {"x": expected}


def test_unknown_dim_lists_the_dynamic_dimensions():
    with pytest.raises(refkern.RefkernError, match=r"'length'.*The model has: n, m"):
        build_model_generator(load_model("(float[n, m] x) => (float[n, m] y) { y = Neg(x) }"), length=3)


def test_kv_cache_sizes_are_consistent():
    shapes = build_model_generator(load_decoder(), past=5, n=3).shapes
    assert shapes == {"ids": (1, 3), "attention_mask": (1, 8), "position_ids": (1, 3), "past_key_0": (1, 1, 5, 16)}


def test_next_feed_of_a_decoder_has_one_new_token_and_the_cache():
    model = load_decoder()
    prefill = Feed(build_model_generator(model, n=3).generate())
    outputs = model.run(prefill)
    decoding = build_next_feed(model.graph, prefill, outputs)
    assert decoding.step == 2
    assert decoding.values["ids"].shape == (1, 1)
    assert decoding.values["attention_mask"].tolist() == [[1, 1, 1, 1]]
    assert decoding.values["position_ids"].tolist() == [[3]]
    assert decoding.values["past_key_0"] is outputs["present_key_0"]


def test_a_sliding_window_cache_has_the_length_of_its_window():
    model = refkern.load(
        onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>
        model (float[batch, n, 24] qkv, float[batch, 1, past, 8] past_key, float[batch, 1, past, 8] past_value,
               int32[batch] lengths, int32 total) => (y, present_key, present_value) {
            y, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads = 1, kv_num_heads = 1, local_window_size = 6, sliding_window_cache = 1>
                (qkv, "", "", past_key, past_value, lengths, total)
        }""")
    )
    shapes = build_generator(model.graph, None).shapes
    assert shapes["past_key"] == shapes["past_value"] == (1, 1, 6, 8)


def test_ids_cover_an_embedding_that_is_stored_transposed():
    text = """(int64[1, 8] ids) => (float[1, 8, 4] y) {
        table = Transpose<perm = [1, 0]>(head)
        y = Gather(table, ids)
    }"""
    model = load_model(text, head=np.ones((4, 100), np.float32))
    assert build_model_generator(model).generate()["ids"].max() == 99
