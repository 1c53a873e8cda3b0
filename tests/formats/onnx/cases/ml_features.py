import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
WORDS = np.array(["b", "x", "a"], object)


def make_ml_case(op, *operands, opset=1, **options):
    return make_case(op, operands, domain="ai.onnx.ml", opset=opset, **options)


CASES = [
    make_ml_case("Scaler", data.floats(4, 3), offset=[0.1, 2.0, -3.0], scale=[0.3, 1.0, -7.0]),
    make_ml_case("Scaler", data.floats(4, 3, dtype=np.float64), offset=[0.1], scale=[0.3]),
    make_ml_case("Scaler", np.int64([[1, 2]]), offset=[0.5], scale=[2.0]),
    *(make_ml_case("Normalizer", np.float32([[1, -4, 2], [0, 0, 0]]), norm=norm) for norm in ("MAX", "L1", "L2")),
    make_ml_case("Normalizer", data.floats(5), norm="L2"),
    make_ml_case("Binarizer", np.float32([[-1, 0.5, 0.6]]), threshold=0.5),
    make_ml_case(
        "Imputer", np.float32([[np.nan, 1], [2, np.nan]]), imputed_value_floats=[7.0, 8.0], replaced_value_float=np.nan
    ),
    make_ml_case("Imputer", np.int64([[0, 1], [2, 0]]), imputed_value_int64s=[7]),
    *(
        make_ml_case("ArrayFeatureExtractor", data.floats(*shape), np.int64([[3], [0]]))
        for shape in ([4], [2, 4], [2, 3, 4])
    ),
    make_ml_case("ArrayFeatureExtractor", data.floats(2, 4), np.int64([4]), rejected="4"),
    make_ml_case("FeatureVectorizer", data.floats(2, 3), data.floats(2, 3), inputdimensions=[2, 4]),
    make_ml_case("OneHotEncoder", WORDS, cats_strings=["a", "b"]),
    make_ml_case("OneHotEncoder", np.float32([[4.5, 1]]), cats_int64s=[1, 4, 9]),
    make_ml_case("OneHotEncoder", WORDS, cats_strings=["a", "b"], zeros=0, rejected="none of the categories"),
    *(
        make_ml_case(
            "CategoryMapper", x, cats_strings=["a", "b"], cats_int64s=[5, 6], default_int64=-2, default_string="?"
        )
        for x in (WORDS, np.int64([6, 7]))
    ),
    *(make_ml_case("LabelEncoder", x, classes_strings=["a", "b"]) for x in (WORDS, np.int64([1, 2]))),
    make_ml_case("LabelEncoder", WORDS, opset=2, keys_strings=["a", "b"], values_floats=[0.1, 0.2]),
    make_ml_case(
        "LabelEncoder", np.float32([0.1, np.nan, 3]), opset=4, keys_floats=[0.1, np.nan], values_int64s=[1, 2]
    ),
    make_ml_case(
        "LabelEncoder", np.int64([2**60, 3]), opset=2, keys_int64s=[2**60], values_strings=["big"], default_string=""
    ),
    make_ml_case("ZipMap", data.floats(2, 3), classlabels_int64s=[3, 1, 2]),
    make_ml_case("ZipMap", data.floats(2), classlabels_strings=["a", "b"]),
]
