"""Models inside C source and zip bundles."""

import io
import itertools
import zipfile

import numpy as np
import pytest

import refkern
from benchmarks.mutations import build_zip
from refkern.formats import c_array
from refkern.formats.onnx.builder import build_op_model
from tests.support import FAILURES
from tests.support.cli import INPUT, MODEL

CONTENT = MODEL.read_bytes()
OTHER_CONTENT = next(path for path in sorted(FAILURES.glob("*/*.tflite")) if path != MODEL).read_bytes()


def format_elements(content, element_format="0x{:02x}"):
    rows = itertools.batched(content, 12, strict=False)
    return ",\n".join("  " + ", ".join(map(element_format.format, row)) for row in rows)


def format_xxd(content, name="model_tflite"):
    return f"unsigned char {name}[] = {{\n{format_elements(content)}\n}};\nunsigned int {name}_len = {len(content)};\n"


MICRO_SOURCE = f"""/* Copyright © {"Licensed under a long license. " * 200} */
// const unsigned char g_old_model[] = {{ {format_elements(OTHER_CONTENT).replace("\n", "")} }};
#include "models/*/model.h"
const char* kLabels[] = {{"yes", "no // }}"}};
const float kScales[2] = {{0.5f, 2.0f}};
const uint8_t g_input[] = {{1, 2, 3}};
alignas(16) const unsigned char g_model[{len(CONTENT)}] DATA_ALIGN_ATTRIBUTE __attribute__((aligned(8))) =
{{ // offset 0, }}
{format_elements(CONTENT, "0x{:X}")}, /* end, 0x00 */
}};
"""
SOURCES = {
    "xxd": format_xxd(CONTENT).encode(),
    "micro": MICRO_SOURCE.encode(),
    "BOM and CRLF": MICRO_SOURCE.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": MICRO_SOURCE.encode("utf-16"),
    "Latin-1": MICRO_SOURCE.encode("latin-1"),
    "signed decimal": f"int8_t m [ ]={{{format_elements(np.frombuffer(CONTENT, np.int8), '{}')}}};".encode(),
    "octal": f"char m[] = {{{format_elements(CONTENT, '0{:o}u')}}};".encode(),
    "padded bundle": bytes(2) + build_zip({"a.tflite": CONTENT, "__MACOSX/._a.tflite": b"x", "labels.txt": b"yes"}),
    "nested bundle": build_zip({"inner.task": build_zip({"a.tflite": CONTENT})}),
    "LLM bundle": build_zip({"TF_LITE_PREFILL_DECODE": CONTENT, "METADATA": b"not a model"}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_only_model_is_extracted_unchanged(name, tmp_path):
    (path := tmp_path / "container").write_bytes(SOURCES[name])
    assert refkern.load(path).file.source == refkern.load(SOURCES[name]).file.source == CONTENT


def test_c_array_may_hold_an_onnx_model():
    proto, feed = build_op_model("Neg", [np.float32([2])])
    assert refkern.load(format_xxd(proto.SerializeToString()).encode()).run(feed)["y0"] == [-2]


def test_one_of_several_arrays_is_selected_by_name(tmp_path):
    (path := tmp_path / "models.cc").write_text(format_xxd(OTHER_CONTENT, "first") + format_xxd(CONTENT, "second"))
    with pytest.raises(refkern.RefkernError, match=r"2 models: first, second\. .*models\.cc/first$"):
        refkern.load(path)
    assert refkern.load(path / "second").file.source == CONTENT


def test_one_of_several_bundled_models_is_selected_by_name(tmp_path):
    members = {"a.tflite": OTHER_CONTENT, "inner.task": bytes(2) + build_zip({"a.tflite": CONTENT})}
    (path := tmp_path / "bundle.task").write_bytes(build_zip(members))
    with pytest.raises(refkern.RefkernError, match=r"2 models: a\.tflite, inner\.task/a\.tflite\. .*task/a\.tflite$"):
        refkern.load(path)
    with pytest.raises(refkern.RefkernError, match=r"no model 'b\.tflite', only a\.tflite"):
        refkern.load(path / "b.tflite")
    assert refkern.load(path / "a.tflite").file.source == OTHER_CONTENT
    assert refkern.load(path / "inner.task").file.source == CONTENT
    assert refkern.load(path / "inner.task/a.tflite").label == f"{path}/inner.task/a.tflite"


def compress_zip(content, compression):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr("a.tflite", content)
    return file.getvalue()


REFUSED = {
    "has no closing brace": format_xxd(CONTENT)[:500].encode(),
    "element '0x100', expected a byte": format_xxd(CONTENT).replace("\n}", ", 0x100}").encode(),
    "only declares an array": b"#pragma once\nextern const unsigned char g_model[];\nextern const int g_model_len;",
    "none is a TFLite model": (format_xxd(b"abc", "a") + format_xxd(b"def", "b")).encode(),
    "#if is not evaluated": f"#if A\n{format_xxd(CONTENT)}#else\n{format_xxd(OTHER_CONTENT)}#endif".encode(),
    "more than 16 bundles": build_zip({f"{index}.task": build_zip({"a.tflite": CONTENT}) for index in range(17)}),
    "not deflated": compress_zip(CONTENT, zipfile.ZIP_BZIP2),
    "damaged": build_zip({"a.tflite": CONTENT}).replace(b"TFL3", b"TFL4"),
    "Unpack it and give": build_zip({"a.tflite": CONTENT, "a.onnx": b"other"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusal_names_the_cause(message):
    with pytest.raises(refkern.RefkernError, match=message):
        refkern.load(REFUSED[message])


def test_containers_past_a_size_limit_are_refused(monkeypatch):
    monkeypatch.setenv("REFKERN_MAX_ELEMENTS", "100000")
    with pytest.raises(refkern.RefkernError, match="REFKERN_MAX_ELEMENTS"):
        refkern.load(compress_zip(CONTENT + bytes(10**6), zipfile.ZIP_DEFLATED))
    monkeypatch.setattr(c_array, "MAX_SOURCE_BYTES", 100)
    with pytest.raises(refkern.RefkernError, match="past the limit of 100 for a C array"):
        refkern.load(SOURCES["xxd"])


@pytest.mark.parametrize(("source", "member"), [("xxd", ""), ("padded bundle", "a.tflite")])
def test_commands_read_a_container_and_never_overwrite_it(source, member, tmp_path):
    (container := tmp_path / "container").write_bytes(SOURCES[source])
    path = container / member
    np.testing.assert_equal(refkern.run(path, INPUT).outputs, refkern.run(MODEL, INPUT).outputs)
    assert refkern.diff(MODEL, path, INPUT).exit_code == 0
    assert refkern.check(path, INPUT, against="litert").exit_code == 0
    for output in container, path:
        with pytest.raises(refkern.RefkernError, match=r"not be overwritten|Cannot write"):
            refkern.run(path, INPUT, output=output)
    assert container.read_bytes() == SOURCES[source]
