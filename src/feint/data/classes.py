"""From the labels that people write (numbers, names, synsets) to a model's class numbers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from feint.data.limits import read_text
from feint.errors import InputError

SYNSET = re.compile(r"n\d{8}")
NUMBER = re.compile(r"-?\d{1,15}([.,]\d*)?(e\+\d\d)?", re.ASCII | re.IGNORECASE)
NUMBERED = re.compile(r"(\d{1,9})\s*[,;:|\s]\s*(.+)", re.ASCII)
TRUTH_NAMES = "truelabel", "trueclass", "groundtruth", "truth", "ytrue"
LABEL_NAMES = "label", *TRUTH_NAMES, "labels", "class", "classid", "classname", "category", "synset", "y"
HEADINGS = {*LABEL_NAMES, "classes", "classnames", "categories", "name", "names", "labelname", "labelnames"}


def heading_key(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))


def read_classes(path: Path) -> list[str]:
    """One name per line, perhaps under a header, and perhaps each after its number."""
    lines = [name for line in read_text(path).split("\n") if (name := line.strip().strip(",;\t "))]
    if lines and all(heading_key(cell) in {*HEADINGS, "id", "index"} for cell in re.split("[,;\t|]", lines[0])):
        del lines[0]
    if not lines:
        raise InputError(f"{path} names no classes; write one name per line.")
    numbered = {int(match[1]): match[2] for match in map(NUMBERED.fullmatch, lines) if match}
    if sorted(numbered) == list(range(len(lines))):
        lines = [numbered[number] for number in range(len(lines))]
    return [line[1:-1].replace('""', '"') if re.fullmatch('".+"', line) else line for line in lines]


def whole_number(label: str) -> int | None:
    """Also as spreadsheets and numpy.savetxt write one: 2.0, 2,0 or 2.000e+00."""
    value = float(label.replace(",", ".")) if NUMBER.fullmatch(label) else 0.5
    return int(value) if value.is_integer() else None


def imagenet_names(subset: str = "imagenet-1k") -> list[str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return [info.index_to_description(index) for index in range(info.num_classes())]


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


UNKNOWN = 100_000  # stands for the number of classes of a model that gives only labels


class ClassMap:
    """`count` is called only if the number of the model's classes matters and it has no `names`."""

    def __init__(self, names: Sequence[str] | None, count: Callable[[], int]) -> None:
        self.names = None if names is None else list(names)
        self._count = count

    @cached_property
    def count(self) -> int:
        return self._count() if self.names is None else len(self.names)

    def resolve(
        self, labels: Iterable[str], where: Callable[[str], str], legend: Sequence[str] | None = None
    ) -> dict[str, int]:
        """The class of each distinct label. `where` describes a label's place, for the error message.

        `legend` has the data's own names for its numbers. They decide if the model knows them all.
        """
        distinct = list(dict.fromkeys(labels))
        own_names = {_key(name) for name in self.names or ()}
        if legend and all(label.isdecimal() and int(label) < len(legend) for label in distinct):
            self._adopt_imagenet([legend[int(label)] for label in distinct])
            matches = {label: self._matches(legend[int(label)]) for label in distinct}
            if all(len(found) == 1 for found in matches.values()):
                return {label: min(found) for label, found in matches.items()}
        if None not in map(whole_number, distinct) and not own_names.issuperset(map(_key, distinct)):
            return {label: self._numbered(label, where) for label in distinct}
        self._adopt_imagenet(distinct)
        if self.names is None:
            return self._by_order(distinct)
        return {label: self._named(label, where) for label in distinct}

    def _adopt_imagenet(self, labels: Sequence[str]) -> None:
        if self.names is None and self.count == 1000:
            guess = ClassMap(imagenet_names(), self._count)
            if all(guess._matches(label) for label in labels):
                self.names = guess.names

    def _numbered(self, label: str, where: Callable[[str], str]) -> int:
        number = whole_number(label)
        if number is None or not 0 <= number < self.count:
            known = f"the model's classes are numbered 0 to {self.count - 1}"
            raise InputError(f"{where(label)} is class {number}, but {known}.")
        return number

    def _named(self, label: str, where: Callable[[str], str]) -> int:
        if not (matches := sorted(self._matches(label))):
            if whole_number(label) is not None:
                return self._numbered(label, where)
            assert self.names is not None
            raise InputError(
                f"{where(label)} names the class {label!r}, which the model does not have (its classes begin "
                f"{'; '.join(self.names[:3])}); use its names or numbers, or give --classes."
            )
        if len(matches) > 1:
            raise InputError(f"{where(label)} names {label!r}, which could be class {matches}; use the number.")
        return matches[0]

    def _by_order(self, labels: list[str]) -> dict[str, int]:
        """A model without names is taken to be trained on these classes, sorted as torchvision's ImageFolder does."""
        if len(labels) != self.count or len(set(map(_key, labels))) != len(labels):
            has = "gives only class numbers" if self.count == UNKNOWN else f"has {self.count} and no names for them"
            raise InputError(
                f"The data names {len(labels)} classes, but the model {has}; "
                "give --classes FILE with one name per line, or label the images by number."
            )
        self.names = sorted(labels)
        return {name: number for number, name in enumerate(self.names)}

    def _matches(self, label: str) -> set[int]:
        if self.names is None:  # they may come later, so nothing is cached yet
            return set()
        key = _key(label)
        whole, synonyms = self._tables
        if key not in whole and (synset := SYNSET.match(key)) and self.count >= 1000:
            return self._synsets.get(synset.group(), set())
        return whole.get(key) or synonyms.get(key, set())

    @cached_property
    def _tables(self) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        whole, synonyms = defaultdict(set), defaultdict(set)
        for number, name in enumerate(self.names or ()):
            whole[_key(name)].add(number)
            if synset := SYNSET.match(name):
                whole[synset.group()].add(number)
            for synonym in name.split(","):
                synonyms[_key(synonym)].add(number)
        return whole, synonyms

    @cached_property
    def _synsets(self) -> dict[str, set[int]]:
        """Synsets stand for class numbers only if the model's names are ImageNet's, in ImageNet's order."""
        from timm.data import ImageNetInfo, infer_imagenet_subset

        has_background = self.count == 1001  # before the others, as in TensorFlow's models, or after them
        subset = infer_imagenet_subset({"num_classes": self.count - has_background})
        if subset is None or self.names is None:
            return {}
        ours, theirs = ([_key(name.split(",")[0]) for name in names] for names in (self.names, imagenet_names(subset)))
        for first in range(1 + has_background):
            if sum(map(str.__eq__, ours[first:], theirs)) >= 0.9 * self.count:
                return {synset: {number} for number, synset in enumerate(ImageNetInfo(subset).label_names(), first)}
        return {}
