import numpy as np

from tests.support import DataGenerator, make_case

data = DataGenerator()
TEXT = np.array([" a  b c ", "a,b,,c", "", "Straße 12"], object)
GRAMS = {
    "pool_int64s": [0, 1, 0, 1, 2, 2, 1, 0, 0, 1, 2],
    "ngram_counts": [0, 2, 8],
    "ngram_indexes": [3, 0, 1, 5, 2, 4],
}

CASES = [
    make_case("StringConcat", [TEXT[:, None], TEXT]),
    *(
        make_case("StringSplit", [TEXT[[0, 1, 3]]], results=2, **options)
        for options in ({}, {"delimiter": ","}, {"maxsplit": 1})
    ),
    *(make_case("RegexFullMatch", [TEXT], pattern=pattern) for pattern in (r"\w+ \d+", r".+ \d+", "(a|b|c|,)*")),
    make_case("RegexFullMatch", [TEXT], pattern=r"\pL+", rejected="in a pattern"),
    make_case(
        "StringNormalizer",
        [np.array([["The", "Straße"]], object)],
        stopwords=["THE"],
        case_change_action="UPPER",
        expected=[np.array([["STRAßE"]], object)],
    ),
    *(
        make_case(
            "TfIdfVectorizer",
            [data.between(0, 2, 3, 20, dtype=np.int64)],
            mode=mode,
            min_gram_length=shortest,
            max_gram_length=3,
            max_skip_count=skips,
            weights=[0.5, 1.5, 2.5, 3.5, 4.5, 5.5],
            **GRAMS,
        )
        for mode in ("TF", "IDF", "TFIDF")
        for shortest, skips in ((1, 0), (1, 2), (2, 1))
    ),
]
