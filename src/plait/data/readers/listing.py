"""Which split a source asks for, and which one a name speaks of."""

import glob
import json
import os
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from plait.data.readers.files import DataFile
from plait.errors import Refusal, Undecided, list_some, nearest

_TRAIN = ("train", "training")
_EVAL = ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing")  # the most fitting first


@dataclass(frozen=True)
class SplitRequest:
    key: str
    name: str | None

    @property
    def is_training(self) -> bool:
        return self.wanted[0] == "train"

    @property
    def wanted(self) -> tuple[str, ...]:
        if self.name:
            return (self.name,)
        return _EVAL if self.key.startswith("data.eval") else _TRAIN

    def word_in(self, name: str) -> str | None:
        """The split of `gsm8k_train-01.jsonl` or `test/part0.csv`. The last word counts: it is the most specific."""
        if self.name and re.search(_as_word(re.escape(self.name)), name, re.IGNORECASE):
            return self.name
        words = re.findall(_as_word("|".join(_TRAIN + _EVAL)), name.lower())
        return words[-1] if words else None

    def among(self, place: str, splits: Collection[str]) -> str:
        for word in self.wanted:
            if word in splits:
                return word
        raise Refusal(
            f"{place} has no split named {self.name or self.wanted[0]}. "
            f"It has {list_some(sorted(splits), 12) or 'none'}: name one as its `split`."
        )


def _as_word(pattern: str) -> str:
    return rf"(?<![a-z])(?:{pattern})(?![a-z])"


_FORMATS = {
    **dict.fromkeys(("jsonl", "json", "ndjson"), "json"),
    **dict.fromkeys(("txt", "text", "md"), "prose"),
    **{"csv": "csv", "tsv": "tsv", "tab": "tsv", "parquet": "parquet", "pq": "parquet", "arrow": "arrow"},
}
_PACKED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
_HIDDEN = re.compile(r"\.|__|~\$")
_JUNK = re.compile(
    r"(readme(\.\w+|[-_.][^.]*(\.(txt|md|rst))?)?|(licen[cs]e|copying|notice|changelog)(\.(txt|md))?|thumbs\.db"
    r"|desktop\.ini|_success|(dataset_infos?|dataset_dict)\.json|.*(~|\.(bak|tmp|lock|crc|md5|sha256)))",
    re.IGNORECASE,
)


def file_format(name: str) -> str | None:
    return _FORMATS.get(Path(_PACKED.sub("", name.lower())).suffix[1:])


def files_at(place: str, path: Path) -> list[DataFile]:
    """All the files, whatever their split or format, in the order in which people count: part2 before part10."""
    try:
        if path.is_dir():
            root, paths = path, _in_folder(path)
        elif path.exists():
            root, paths = path.parent, [path]
        else:
            root, paths = _matches(place, path)
        for each in (each for each in paths if root != path or file_format(each.name)):
            if not each.exists():
                raise Refusal(f"{place}: {each} is a link to a file that is gone. Mend or remove it.")
            if not each.is_file():
                raise Refusal(f"{place}: {each} is a pipe or a device, which can't be read twice. Save it to a file.")
    except OSError as error:
        raise Refusal(f"{place}: {error.filename} can't be read ({error.strerror}). Check its permissions.") from None
    return sorted((DataFile(each, str(each.relative_to(root))) for each in paths), key=_natural_order)


def _in_folder(folder: Path) -> list[Path]:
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


def _matches(place: str, pattern: Path) -> tuple[Path, list[Path]]:
    # What exists is taken literally, so that a folder may have brackets in its name.
    root = next(parent for parent in pattern.parents if parent.exists())
    rest = pattern.relative_to(root)
    if not re.search(r"[*?[]", str(rest)):
        like = nearest(rest.parts[0], (path.name for path in root.iterdir()), cutoff=0.6) if root.is_dir() else ""
        raise Refusal(
            f"{place} doesn't exist. " + (f"The nearest name in {root} is {like}." if like else "Check the path.")
        )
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


EVERY_SPLIT = "all"

_NO_ROWS = re.compile(
    r".*\.(png|jpe?g|gif|webp|svg|bmp|tiff?|ico|wav|mp3|flac|ogg|mp4|py|pyc|sh|ipynb|ya?ml|toml|cfg|ini|log|cff|bib"
    r"|jinja|idx|sha1|sha512|sig)|makefile|dockerfile|(md5|sha\d+)sums|authors|citation|version",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FileSelector:
    path: Path
    split: SplitRequest

    def among(self, found: list[DataFile]) -> list[DataFile]:
        is_folder = self.path.is_dir()
        files = [file for file in found if self._can_read(file, is_folder)]
        if not files:
            others = f", only {list_some([file.name for file in found])}" if found else ""
            raise Refusal(
                f"{self._place} has no data files{others}. It needs JSON, CSV, TSV, Parquet, Arrow or "
                ".txt files: unpack archives, and name files with other endings by a glob."
            )
        chosen = self._of_split(files, is_folder)
        if is_folder:
            self._check_prose(chosen)
        taken = set(chosen)
        self._check_others([file for file in files if file not in taken], chosen)
        self._check_unreadable([file for file in found if not self._can_read(file, is_folder)], chosen)
        return chosen

    def _can_read(self, file: DataFile, is_folder: bool) -> bool:
        return bool(file_format(file.name)) if is_folder else file.path.suffix not in (".part", ".crdownload")

    def _of_split(self, files: list[DataFile], is_folder: bool) -> list[DataFile]:
        split = self.split
        by_split: dict[str | None, list[DataFile]] = {}
        for file in files:
            by_split.setdefault(self._word(file), []).append(file)
        words = [word for word in by_split if word]
        if split.name == EVERY_SPLIT and EVERY_SPLIT not in words:
            return files
        if len(by_split) == 1 and not split.name and not (is_folder and words):
            return files  # nothing says that these are of another split, or a glob has asked for just these
        if None in by_split and split.is_training and not (is_folder and set(words) & set(split.wanted)):
            return [file for file in files if self._word(file) in (None, *split.wanted)]
        return by_split[split.among(self._place, words)]

    def _check_prose(self, chosen: list[DataFile]) -> None:
        prose = [file.name for file in chosen if file_format(file.name) == "prose"]
        if 0 < len(prose) < len(chosen):
            suffix = next(file.path.suffix for file in chosen if file_format(file.name) != "prose")
            raise Refusal(
                f"{self._place} holds plain text ({list_some(prose, 2)}) beside files of rows, and it may be notes or "
                f"data. Name the files with a glob, such as *{suffix}"
            )

    def _check_others(self, others: list[DataFile], chosen: list[DataFile]) -> None:
        """`blood-test.csv` may be no split, but `qa-test.csv` beside `qa-train.csv` is one."""
        if self.split.name:
            return
        frames = {("", ""), *map(self._frame, chosen)} - {None}
        if doubtful := [file.name for file in others if self._frame(file) not in frames or self._is_wanted(file)]:
            word = next(filter(None, map(self._word, chosen)), "train")
            raise self._undecided(
                f"The names in {self._place} leave open whether {list_some(doubtful)} "
                f"{'are' if doubtful[1:] else 'is'} to be read beside {list_some([file.name for file in chosen])}.\n"
                f"To read every file, set {self._with(EVERY_SPLIT)}\n"
                f"To leave {'them' if doubtful[1:] else 'it'} out, name the files, or set {self._with(word)}",
                chosen,
            )

    def _check_unreadable(self, others: list[DataFile], chosen: list[DataFile]) -> None:
        """A file with the stem of one that is read is its source or its copy."""
        stems, words = {_stem(file) for file in chosen}, set(map(self._word, chosen))
        others = [file for file in others if not _NO_ROWS.fullmatch(file.path.name) and _stem(file) not in stems]
        if self.split.name and self.split.name != EVERY_SPLIT:
            others = [file for file in others if self._word(file) in words]
        elif not self.split.name:
            others = [file for file in others if self._frame(file) != ("", "") or self._is_wanted(file)]
        if others:
            root = chosen[0].path.parents[chosen[0].name.count("/")]
            pattern = root / "**" / f"*{chosen[0].path.suffix}"
            raise self._undecided(
                f"{self._place} holds {list_some([file.name for file in others])}, which may be "
                "data, but not in a form "
                "that plait reads. Unpack or convert such files, finish their download, or give them their format's "
                f"ending. To leave them out, name the others, as in {shlex.quote(f'{self.split.key}={pattern}')}",
                chosen,
            )

    def _is_wanted(self, file: DataFile) -> bool:
        """Of an evaluation's words only one is taken, but `train` and `training` mean the same."""
        return self.split.is_training and self._word(file) in self.split.wanted

    def _word(self, file: DataFile) -> str | None:
        if file_format(file.name) != "prose":
            return self.split.word_in(file.name)
        # Documents have titles, and `the-great-train-robbery.txt` is no split: here the word must stand alone.
        parts = [re.sub(r"[-_]?\d.*", "", part) for part in re.split(r"[/.]", file.name.lower())]
        return next((part for part in reversed(parts) if self.split.word_in(part) == part), None)

    def _frame(self, file: DataFile) -> tuple[str, str] | None:
        """What stands before and after a name's split word, without the numbers of shards."""
        word, parts = self._word(file), re.split(r"[/.]", file.name.lower())
        part = next((part for part in reversed(parts) if word and self.split.word_in(part) == word), None)
        if not (word and part):
            return None
        before, _, after = part.rpartition(word)
        return re.sub(r"[\d\W_]", "", before), re.sub(r"\d.*|[\W_]", "", after)

    def _undecided(self, message: str, chosen: list[DataFile]) -> Undecided:
        return Undecided(message, {"path": [str(file.path) for file in chosen]})

    def _with(self, split: str) -> str:
        path = json.dumps(str(self.path), ensure_ascii=False)
        return shlex.quote(f"{self.split.key}={{path: {path}, split: {split}}}")

    @property
    def _place(self) -> str:
        return f"{self.split.key}={self.path}"


def _stem(file: DataFile) -> str:
    """`shard.001` and `shard.002` have none in common."""
    return re.sub(r"(\.[a-z]\w*)?(\.(gz|gzip|bz2|xz|zstd?))?$", "", file.name.lower(), count=1)
