"""Binary word features, which carry an instruction's words to the policy without a learned bottleneck."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from t2da.schema import StrictModel

MAX_WORDS, MAX_PAIRS = 1024, 512  # the most frequent are retained
_CJK = "\u3040-\u9fff"  # written without spaces, so each character counts as a word
_WORD = re.compile(rf"[{_CJK}]|[^\W\d_{_CJK}]+")


class WordFeatures(StrictModel):
    """A feature is a word, or "a b" for word a anywhere before word b."""

    names: tuple[str, ...] = ()

    @classmethod
    def from_templates(cls, templates: Iterable[str]) -> "WordFeatures":
        """The words that vary between `templates`, and the pairs that distinguish two with the same words."""
        sequences = list(dict.fromkeys(map(split_words, templates)))
        word_counts = Counter(word for words in sequences for word in sorted(set(words)))
        varying = [word for word, count in word_counts.most_common() if count < len(sequences)]
        by_word_set = defaultdict(list)
        for words in sequences:
            by_word_set[frozenset(words)].append(words)
        pair_counts: Counter[str] = Counter()
        for group in (group for group in by_word_set.values() if len(group) > 1):
            pair_sets = [_list_pairs(words) for words in group]
            pair_counts.update(sorted(set.union(*pair_sets) - set.intersection(*pair_sets)))
        return cls(names=(*varying[:MAX_WORDS], *(pair for pair, _ in pair_counts.most_common(MAX_PAIRS))))

    def compute_features(self, templates: Sequence[str]) -> np.ndarray:
        """(B, len(names)) zeros and ones. Other words are ignored."""
        columns = {name: column for column, name in enumerate(self.names)}
        features = np.zeros((len(templates), len(columns)), np.float32)
        for row, words in enumerate(map(split_words, templates) if columns else ()):
            features[row, [columns[name] for name in _list_pairs(words).union(words) if name in columns]] = 1
        return features


def split_words(template: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(template.lower()))


def _list_pairs(words: Sequence[str]) -> set[str]:
    return {f"{first} {second}" for first, second in combinations(words, 2)}
