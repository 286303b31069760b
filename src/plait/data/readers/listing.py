"""Lists the files that a path, a folder or a glob stands for, and selects those of a split.

No file that may hold data is left out on a guess: where the names leave that open, the source is refused.
"""

import glob
import json
import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from plait.config.data_formats import file_format, strip_compression
from plait.data.readers.files import DataFile
from plait.errors import Refusal, Undecided, list_some, nearest

# These are the words of `datasets.data_files`, which takes seconds to import. A test keeps them equal.
TRAIN_WORDS = ("train", "training")
EVAL_WORDS = ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing")  # by preference
EVERY_SPLIT = "all"

_HIDDEN = re.compile(r"\.|__|~\$")
_JUNK = re.compile(
    r"(readme(\.\w+|[-_.][^.]*(\.(txt|md|rst))?)?|(licen[cs]e|copying|notice|changelog)(\.(txt|md))?|thumbs\.db"
    r"|desktop\.ini|_success|(dataset_infos?|dataset_dict)\.json|.*(~|\.(bak|tmp|lock|crc|md5|sha256)))",
    re.IGNORECASE,
)
PICTURE_NAME = re.compile(
    r".*\.(png|jpe?g|jfif|jp2|mpo|gif|webp|avif|hei[cf]|svg|bmp|tiff?|p[bgp]m|ico)", re.IGNORECASE
)
_NEVER_DATA = re.compile(
    rf"{PICTURE_NAME.pattern}|.*\.(wav|mp3|flac|ogg|mp4|py|pyc|sh|ipynb|ya?ml|toml|cfg|ini|log|cff|bib"
    r"|jinja|idx|sha1|sha512|sig)|makefile|dockerfile|(md5|sha\d+)sums|authors|citation|version",
    re.IGNORECASE,
)
_NO_AFFIXES = ("", "")


def list_files(place: str, path: Path) -> list[DataFile]:
    """List all files but junk, whatever their split or format, in natural order: part2 before part10."""
    try:
        if path.is_dir():
            root, paths = path, _walk(path)
        elif path.exists():
            root, paths = path.parent, [path]
        else:
            root, paths = _glob(place, path)
        for each in (each for each in paths if root != path or file_format(each.name)):
            if not each.exists():
                raise Refusal(f"{place}: {each} is a link to a file that is gone. Mend or remove it.")
            if not each.is_file():
                raise Refusal(f"{place}: {each} is a pipe or a device, which can't be read twice. Save it to a file.")
    except OSError as error:
        raise Refusal(f"{place}: {error.filename} can't be read ({error.strerror}). Check its permissions.") from None
    return sorted((DataFile(each, str(each.relative_to(root))) for each in paths), key=_natural_order)


def _walk(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    paths, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _HIDDEN.match(name))
        paths += [path for name in names if not _is_junk(path := Path(parent, name))]
    return paths


def _glob(place: str, pattern: Path) -> tuple[Path, list[Path]]:
    # What exists is taken literally, so that a folder may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.exists())
    rest = pattern.relative_to(root)
    if not re.search(r"[*?[]", str(rest)):
        like = nearest(rest.parts[0], (path.name for path in root.iterdir()), cutoff=0.6) if root.is_dir() else ""
        remedy = f"The nearest name in {root} is {like}." if like else "Check the path."
        raise Refusal(f"{place} doesn't exist. {remedy}")
    matches = [Path(name) for name in glob.glob(str(rest), root_dir=root, recursive=True)]  # noqa: PTH207
    paths = [root / each for each in matches if not _is_junk(root / each) and "__MACOSX" not in each.parts]
    if files := [path for path in paths if not path.is_dir()]:
        return root, files
    raise Refusal(f"{place} matches no data files. Check the pattern: * stays within a folder, and **/ goes below it.")


def _is_junk(path: Path) -> bool:
    is_of_datasets = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return bool(_HIDDEN.match(path.name) or _JUNK.fullmatch(path.name) or is_of_datasets)


def _natural_order(file: DataFile) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", file.name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name


@dataclass(frozen=True)
class SplitRequest:
    """The split that a source asks for: the one that it names, or else one that suits its setting."""

    key: str  # "data.train" or "data.eval"
    name: str | None

    @property
    def candidates(self) -> tuple[str, ...]:
        if self.name:
            return (self.name,)
        return EVAL_WORDS if self.key.startswith("data.eval") else TRAIN_WORDS

    @property
    def is_training(self) -> bool:
        return self.candidates[0] == "train"

    def word_in(self, name: str) -> str | None:
        """Find the split in `gsm8k_train-01.jsonl` or `test/part0.csv`. The last word is the most specific."""
        if self.name and re.search(rf"(?<![a-z]){re.escape(self.name)}(?![a-z])", name, re.IGNORECASE):
            return self.name
        words = (word for word in reversed(re.findall("[a-z]+", name.lower())) if word in TRAIN_WORDS + EVAL_WORDS)
        return next(words, None)

    def is_split_name(self, name: str) -> bool:
        return self.word_in(name) == name

    def choose(self, place: str, splits: Collection[str]) -> str:
        """Return the preferred one of the `splits` that `place` has."""
        for word in self.candidates:
            if word in splits:
                return word
        raise Refusal(
            f"{place} has no split named {self.candidates[0]}. "
            f"It has {list_some(sorted(splits), 12) or 'none'}: name one as its `split`."
        )


class FileSelector:
    """Selects the files to read from a folder or a glob, by the rules in docs/files.md."""

    def __init__(self, path: Path, split: SplitRequest) -> None:
        self._path, self._split, self._is_folder, self._place = path, split, path.is_dir(), f"{split.key}={path}"

    def select(self, found: list[DataFile]) -> list[DataFile]:
        files = [file for file in found if self._is_readable(file)]
        if not files:
            others = f", only {list_some([file.name for file in found])}" if found else ""
            raise Refusal(
                f"{self._place} has no data files{others}. It needs JSON, CSV, TSV, Parquet, Arrow or "
                ".txt files: unpack archives, and name files with other endings by a glob."
            )
        chosen = self._filter_by_split(files)
        texts = [file.name for file in chosen if file_format(file.name) == "text"]
        if self._is_folder and 0 < len(texts) < len(chosen):
            suffix = next(file.path.suffix for file in chosen if file_format(file.name) != "text")
            raise Refusal(
                f"{self._place} holds plain text ({list_some(texts, 2)}) beside files of rows, and it may be notes or "
                f"data. Name the files with a glob, such as *{suffix}"
            )
        if not self._split.name:
            taken = set(chosen)
            self._check_left_out([file for file in files if file not in taken], chosen)
        self._check_unreadable([file for file in found if not self._is_readable(file)], chosen)
        return chosen

    def _is_readable(self, file: DataFile) -> bool:
        return bool(file_format(file.name)) if self._is_folder else file.path.suffix not in (".part", ".crdownload")

    def _filter_by_split(self, files: list[DataFile]) -> list[DataFile]:
        split, found = self._split, set(map(self._split_word, files))
        words = {word for word in found if word}
        if split.name == EVERY_SPLIT and EVERY_SPLIT not in words:
            return files
        if len(found) == 1 and not split.name and not (self._is_folder and words):
            return files  # nothing says that these are of another split, or a glob has asked for just these
        if None in found and split.is_training and not (self._is_folder and words & set(split.candidates)):
            wanted = (None, *split.candidates)
        else:
            wanted = (split.choose(self._place, words),)
        return [file for file in files if self._split_word(file) in wanted]

    def _check_left_out(self, others: list[DataFile], chosen: list[DataFile]) -> None:
        """`blood-test.csv` may be no split, but `qa-test.csv` beside `qa-train.csv` is one."""
        affixes = {_NO_AFFIXES, *map(self._affixes, chosen)} - {None}
        if doubtful := [file.name for file in others if self._affixes(file) not in affixes or self._is_train(file)]:
            word = next(filter(None, map(self._split_word, chosen)), "train")
            verb, pronoun = ("are", "them") if doubtful[1:] else ("is", "it")
            raise Undecided(
                f"The names in {self._place} leave open whether {list_some(doubtful)} {verb} to be read beside "
                f"{list_some([file.name for file in chosen])}.\n"
                f"To read every file, set {self._setting(EVERY_SPLIT)}\n"
                f"To leave {pronoun} out, name the files, or set {self._setting(word)}",
                {"path": [str(file.path) for file in chosen]},
            )

    def _check_unreadable(self, others: list[DataFile], chosen: list[DataFile]) -> None:
        """Refuse files that may be data. One with the stem of a chosen file is taken for its original or its copy."""
        stems, words = set(map(_stem, chosen)), set(map(self._split_word, chosen))
        others = [file for file in others if not _NEVER_DATA.fullmatch(file.path.name) and _stem(file) not in stems]
        if not self._split.name:
            others = [file for file in others if self._affixes(file) != _NO_AFFIXES or self._is_train(file)]
        elif self._split.name != EVERY_SPLIT:
            others = [file for file in others if self._split_word(file) in words]
        if others:
            pattern = chosen[0].path.parents[chosen[0].name.count("/")] / "**" / f"*{chosen[0].path.suffix}"
            raise Undecided(
                f"{self._place} holds {list_some([file.name for file in others])}, which may be data, but not in a "
                "form that plait reads. Unpack or convert such files, finish their download, or give them their "
                "format's ending. To leave them out, name the others, as in "
                f"{shlex.quote(f'{self._split.key}={pattern}')}",
                {"path": [str(file.path) for file in chosen]},
            )

    def _is_train(self, file: DataFile) -> bool:
        """Only one of the evaluation words is taken, but `train` and `training` mean the same."""
        return self._split.is_training and self._split_word(file) in self._split.candidates

    def _split_word(self, file: DataFile) -> str | None:
        if file_format(file.name) != "text":
            return self._split.word_in(file.name)
        # Documents have titles, and `the-great-train-robbery.txt` is no split: here the word must stand alone.
        parts = [re.sub(r"[-_]?\d.*", "", part) for part in re.split(r"[/.]", file.name.lower())]
        return next(filter(self._split.is_split_name, reversed(parts)), None)

    def _affixes(self, file: DataFile) -> tuple[str, str] | None:
        """Return what stands before and after a name's split word, without the numbers of shards."""
        word, parts = self._split_word(file), re.split(r"[/.]", file.name.lower())
        part = next((part for part in reversed(parts) if word and self._split.word_in(part) == word), None)
        if not (word and part):
            return None
        before, _, after = part.rpartition(word)
        return re.sub(r"[\d\W_]", "", before), re.sub(r"\d.*|[\W_]", "", after)

    def _setting(self, split: str) -> str:
        path = json.dumps(str(self._path), ensure_ascii=False)
        return shlex.quote(f"{self._split.key}={{path: {path}, split: {split}}}")


def _stem(file: DataFile) -> str:
    """Strip the endings, but no number: `shard.001` and `shard.002` have no stem in common."""
    return re.sub(r"\.[a-z]\w*$", "", strip_compression(file.name.lower()))
